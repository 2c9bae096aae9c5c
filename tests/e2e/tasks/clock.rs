//! Setting a node's wall clock changes none of its agent's waits.

mod needs_faketime {
    use std::fs;
    use std::path::Path;

    use serde_json::json;

    use crate::support::cluster::CONTROLLER;
    use crate::support::site::Site;

    /// Debian's libfaketime, which shifts the wall clock of one process by what a file says.
    fn faketime() -> String {
        let folders = fs::read_dir("/usr/lib").unwrap().flatten();
        let mut libraries = folders.map(|folder| folder.path().join("faketime/libfaketimeMT.so.1"));
        libraries.find(|library| library.exists()).expect("libfaketime is installed").display().to_string()
    }

    fn set_clock(site: &Site, offset: &str) {
        fs::write(site.path("clock.new"), offset).unwrap();
        fs::rename(site.path("clock.new"), Path::new(&site.path("clock"))).unwrap();
    }

    #[test]
    #[ignore = "needs faketime"]
    fn a_clock_set_back_does_not_stall_a_restart() {
        let mut site = Site::cluster(&[]);
        set_clock(&site, "+2h");
        site.variables = vec![
            ("LD_PRELOAD", faketime()),
            ("FAKETIME_TIMESTAMP_FILE", site.path("clock")),
            ("FAKETIME_NO_CACHE", "1".into()),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1".into()),
        ];
        site.spawn_agent("a", CONTROLLER, &site.path(&format!("{CONTROLLER}/join-token")));
        site.variables.clear();
        site.job("crash", site.traced("", "exit 1"), json!({}));
        site.start_number("crash", 5);
        site.copy_waits("crash", "CrashLoop");
        set_clock(&site, "+0");
        site.start_number("crash", site.starts("crash").len() + 2);
    }
}
