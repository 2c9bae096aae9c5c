//! Registry credentials from a pull secret.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use crate::api::SecretData;
use crate::workload::Credentials;

#[derive(Deserialize)]
struct DockerConfig {
    auths: BTreeMap<String, Login>,
}

#[derive(Deserialize)]
struct Login {
    username: Option<String>,
    password: Option<String>,
    /// The user name and the password together, as `username:password` in base64.
    auth: Option<String>,
}

/// The error completes a sentence that begins with the secret's name, and quotes none of the secret's content.
pub(super) fn credentials(secret: &SecretData, image: &str) -> Result<Credentials, String> {
    let pair = |username: &str, password: &str| Credentials { username: username.into(), password: password.into() };
    if let (Some(username), Some(password)) = (secret.get("username"), secret.get("password")) {
        return Ok(pair(username.expose(), password.expose()));
    }
    let config = secret.get(".dockerconfigjson").ok_or("needs the keys username and password, or .dockerconfigjson")?;
    let config: DockerConfig = serde_json::from_str(config.expose())
        .map_err(|_| "has a .dockerconfigjson that is not Docker's config.json")?;
    let registry = registry_of(image);
    let found = config.auths.iter().filter(|(server, _)| host_of(server) == registry).find_map(|(_, login)| {
        if let (Some(username), Some(password)) = (&login.username, &login.password) {
            return Some(pair(username, password));
        }
        let both = String::from_utf8(BASE64_STANDARD.decode(login.auth.as_ref()?).ok()?).ok()?;
        both.split_once(':').map(|(username, password)| pair(username, password))
    });
    found.ok_or_else(|| format!("has no login for {registry} in its .dockerconfigjson"))
}

fn registry_of(image: &str) -> &str {
    match image.split_once('/') {
        Some((first, _)) if first.contains(['.', ':']) || first == "localhost" => host_of(first),
        _ => "docker.io",
    }
}

fn host_of(server: &str) -> &str {
    let address = server.split_once("://").map_or(server, |(_, address)| address);
    match address.split_once('/').map_or(address, |(host, _)| host) {
        "index.docker.io" | "registry-1.docker.io" => "docker.io",
        host => host,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Sensitive;

    #[test]
    fn a_login_goes_only_to_its_own_registry() {
        let config = r#"{"auths": {"https://index.docker.io/v1/": {"auth": "aHViOnB3"},
            "images.example:5000": {"username": "own", "password": "pw"}}}"#;
        let secret = [(".dockerconfigjson".into(), Sensitive::new(config))].into();
        let user = |image| credentials(&secret, image).map(|login| login.username);
        assert_eq!(user("postgres:17"), Ok("hub".into()));
        assert_eq!(user("team/app"), Ok("hub".into()));
        assert_eq!(user("images.example:5000/app"), Ok("own".into()));
        assert!(user("images.example/app").unwrap_err().contains("no login for images.example"));
    }
}
