//! Keeps the generated parts of `docs/` current: a test fails while one is stale, and `UPDATE_DOCS=1` rewrites it.

use std::path::{Path, PathBuf};

const MARK: &str =
    "<!-- The rest of this page is generated from the source: UPDATE_DOCS=1 cargo test --lib cli:: -->\n";

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").join(name)
}

/// What follows the page's mark must be `generated`.
pub fn check_part(name: &str, generated: &str) {
    let page = std::fs::read_to_string(path(name)).unwrap();
    let (written, _) = page.split_once(MARK).unwrap_or_else(|| panic!("docs/{name} lacks the line {MARK}"));
    check_file(name, &format!("{written}{MARK}\n{generated}"));
}

fn check_file(name: &str, wanted: &str) {
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path(name), wanted).unwrap();
    }
    let is_current = std::fs::read_to_string(path(name)).is_ok_and(|found| found == wanted);
    assert!(is_current, "docs/{name} is stale; regenerate it with: UPDATE_DOCS=1 cargo test --lib cli::");
}
