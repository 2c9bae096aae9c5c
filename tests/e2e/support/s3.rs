//! A real S3 server on loopback: SeaweedFS, which checks each request's signature.

use std::fs;
use std::process::Command;

use serde_json::json;

use super::site::{Site, until};

pub const ACCESS_KEY: &str = "key-for-backups";
pub const SECRET_KEY: &str = "secret-of-the-bucket";

impl Site {
    /// Gives restic's URL for a bucket, which restic makes. Returns once the server takes requests.
    pub fn s3(&mut self) -> String {
        let credentials = json!([{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]);
        let identity =
            json!({"name": "backups", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]});
        fs::write(self.path("s3.json"), json!({"identities": [identity]}).to_string()).unwrap();
        fs::create_dir(self.path("s3")).unwrap();

        let mut weed = Command::new("weed");
        weed.current_dir(self.path("s3")).args(["server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]);
        weed.args(["-master.telemetry=false", "-master.volumeSizeLimitMB=512", "-volume.max=32"]);
        weed.args(["-s3.port.iceberg=0", "-s3.config=../s3.json", "-volume.preStopSeconds=0"]);
        for part in ["master", "volume", "filer", "s3"] {
            for port in [format!("{part}.port"), format!("{part}.port.grpc")] {
                weed.arg(format!("-{port}={}", self.port(&port)));
            }
        }
        for part in ["filer", "s3"] {
            weed.arg(format!("-{part}.localSocket={}", self.path(&format!("{part}.sock"))));
        }
        self.spawn("s3", &mut weed);
        let address = self.address("s3.port");
        until("the S3 server listens", || std::net::TcpStream::connect(&address).is_ok());
        format!("s3:http://{address}/backups")
    }
}
