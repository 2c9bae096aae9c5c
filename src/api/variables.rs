//! `$(NAME)` in a task's command, arguments and environment, and in a fence agent's options.

use crate::api::Strings;

/// The kernel's limit on one argument or variable. Without a limit, variables that refer to each
/// other could grow without end.
const MAX_TEXT_BYTES: usize = 128 << 10;

/// `rack` becomes `BERTH_LABEL_RACK`, and `example.com/disk-type` `BERTH_LABEL_EXAMPLE_COM_DISK_TYPE`.
pub fn of_label(name: &str) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_uppercase() } else { '_' };
    "BERTH_LABEL_".chars().chain(name.chars().map(plain)).collect()
}

/// `http` becomes `BERTH_PORT_HTTP`.
pub fn of_port(name: &str) -> String {
    format!("BERTH_PORT_{}", name.to_ascii_uppercase().replace('-', "_"))
}

/// Returns all of a task's variables. Those in `env` may refer to any other, and a circular reference stays as typed.
pub fn resolve(fixed: Strings, env: &Strings) -> Result<Strings, String> {
    let mut resolved = fixed;
    let mut open: Vec<_> = env.iter().filter(|(name, _)| !resolved.contains_key(*name)).collect();
    while !open.is_empty() {
        let is_open = |name: &str| env.contains_key(name) && !resolved.contains_key(name);
        let (mut ready, mut blocked): (Vec<_>, Vec<_>) =
            open.into_iter().partition(|(_, text)| !pieces(text).any(|piece| name_in(piece).is_some_and(is_open)));
        if ready.is_empty() {
            ready.append(&mut blocked);
        }
        let values = ready.into_iter().map(|(name, text)| Ok((name.clone(), expand(text, &resolved)?)));
        resolved.extend(values.collect::<Result<Vec<_>, String>>()?);
        open = blocked;
    }
    Ok(resolved)
}

pub fn expand_all(words: &[String], variables: &Strings) -> Result<Vec<String>, String> {
    words.iter().map(|word| expand(word, variables)).collect()
}

pub fn expand(text: &str, variables: &Strings) -> Result<String, String> {
    let mut expanded = String::new();
    for piece in pieces(text) {
        expanded += name_in(piece).and_then(|name| variables.get(name)).map_or(piece, String::as_str);
        if expanded.len() > MAX_TEXT_BYTES {
            return Err(format!("an argument or variable is longer than {MAX_TEXT_BYTES} bytes once $(…) is replaced"));
        }
    }
    Ok(expanded)
}

/// The names of the variables that `text` refers to.
pub fn references(text: &str) -> impl Iterator<Item = &str> {
    pieces(text).filter_map(name_in)
}

/// Cuts before each `$` and after each `)`, so that a reference is a piece of its own.
fn pieces(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive(')').flat_map(|part| <[&str; 2]>::from(part.split_at(part.rfind('$').unwrap_or(0))))
}

fn name_in(piece: &str) -> Option<&str> {
    piece.strip_prefix("$(")?.strip_suffix(')')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn strings(pairs: &[(&str, &str)]) -> Strings {
        pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
    }

    #[test]
    fn only_the_tasks_own_variables_are_replaced() {
        let variables = strings(&[("A", "1"), ("B", "$(A)")]);
        for (text, expanded) in [
            ("x$(A)y$(A)", "x1y1"),
            ("$(B)", "$(A)"),
            ("echo $$ $A ${A} $(date +%s) $(C) $( $(A", "echo $$ $A ${A} $(date +%s) $(C) $( $(A"),
            ("$(cat $(A))", "$(cat 1)"),
        ] {
            assert_eq!(expand(text, &variables).unwrap(), expanded);
        }
    }

    #[test]
    fn variables_refer_to_each_other_but_a_secret_is_taken_as_it_is() {
        let env = strings(&[("A", "$(Z)/a"), ("Z", "$(PASSWORD)@$(NODE)"), ("NODE", "mine"), ("LOOP", "$(LOOP):$(A)")]);
        let all = resolve(strings(&[("NODE", "n1"), ("PASSWORD", "$(NODE)")]), &env).unwrap();
        assert_eq!([&all["A"], &all["NODE"], &all["LOOP"]], ["$(NODE)@n1/a", "n1", "$(LOOP):$(NODE)@n1/a"]);
    }

    #[test]
    fn variables_that_double_each_other_are_refused() {
        let env = (1..64).map(|n| (format!("V{n}"), format!("$(V{0})$(V{0})", n - 1))).collect();
        assert!(resolve(strings(&[("V0", "x")]), &env).unwrap_err().contains("longer than"));
    }
}
