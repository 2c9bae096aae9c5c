//! Finds the test plugin, whose source is in `tests/plugin/`.

use std::path::Path;

use super::cloud::Cloud;

impl Cloud {
    /// The command line of an instance on this cloud. `tests/plugin/root.rs` lists the flags.
    pub fn plugin_command(&self, flags: &[&str]) -> Vec<String> {
        let program = Path::new(env!("CARGO_BIN_EXE_berth")).with_file_name("examples/test-plugin");
        // Plain `cargo test` builds examples, but not when it is given `--test`.
        assert!(program.exists(), "{} is missing; run `cargo build --example test-plugin`", program.display());
        let start = [program.display().to_string(), "--cloud".into(), self.dir().display().to_string()];
        start.into_iter().chain(flags.iter().map(|flag| flag.to_string())).collect()
    }
}
