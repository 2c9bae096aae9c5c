//! A real database, moved under a client that knows only its name.

use std::path::PathBuf;

/// Debian keeps the server's programs off the `PATH`.
pub fn search_path() -> String {
    let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let newest: Option<PathBuf> = versions.map(|version| version.path().join("bin")).max();
    format!("{}:{}", newest.unwrap_or("/usr/bin".into()).display(), std::env::var("PATH").unwrap())
}

mod needs_postgres {
    use std::fs;

    use serde_json::json;

    use super::search_path;
    use crate::support::cluster::CONTROLLER;
    use crate::support::records::{shell, with};
    use crate::support::site::{Site, until};

    const SERVER: &str = "
        [ -e data/pg/PG_VERSION ] || initdb --auth=trust --no-sync -U postgres data/pg
        echo 'host all all 127.0.0.0/8 trust' > data/pg/pg_hba.conf
        exec postgres -D data/pg -h $BERTH_NODE_IP -p $PGPORT -k ''";

    /// It notes each row whose commit was acknowledged, and the address that served it.
    const CLIENT: &str = "
        until psql -c 'create table if not exists rows (n int)'; do sleep 0.2; done
        n=0
        while n=$((n + 1)); do
            psql -Atqc \"insert into rows values ($n) returning n, inet_server_addr()\" > row && cat row >> $SITE/committed
            sleep 0.05
        done";

    #[test]
    #[ignore = "needs postgres"]
    fn a_drain_loses_no_committed_row_and_the_name_follows() {
        let mut site = Site::without_docker();
        // A resolver cannot be given a port, so the name server takes the usual one on an address of its own.
        let name_server = format!("127.53.{}.{}", fastrand::u8(..), fastrand::u8(1..255));
        let upstream = site.address("upstream");
        site.agent_with("a", CONTROLLER, &["--address", "127.0.0.2"]);
        let role = json!({"name": "disks", "type": "Monolith"});
        let plugin = json!({"name": "plugin", "command": ["berth", "csi-local", "--pool", site.path("pool")], "csiPlugin": role});
        site.job("disks", plugin, json!({"type": "System"}));

        let port = site.port("sql");
        let variables = json!({"env": {"PATH": search_path(), "PGPORT": port.to_string(), "PGUSER": "postgres", "SITE": site.path("")}});
        let server = json!({
            "user": "65534:65534", "stopSignal": "SIGINT",
            "ports": [{"name": "sql", "port": port}],
            "readiness": {"command": ["sh", "-c", "pg_isready -h $BERTH_NODE_IP"]},
            "mounts": [{"template": "data", "path": "data"}],
        });
        let template =
            json!({"name": "data", "spec": {"plugin": "disks", "capacity": "256Mi", "owner": "65534:65534"}});
        site.job("db", with(with(shell(SERVER), variables.clone()), server), json!({"volumeTemplates": [template]}));
        site.ready("job/db");

        site.agent_with(
            "b",
            CONTROLLER,
            &["--address", "127.0.0.3", "--dns", &name_server, "--dns-upstream", &upstream],
        );
        let client = json!({
            "env": {"PGHOST": "db.default.berth"},
            "files": [{"path": "/etc/resolv.conf", "text": format!("nameserver {name_server}\n")}],
        });
        site.job("client", with(with(shell(CLIENT), variables), client), json!({"nodeSelector": {"name": "b"}}));
        let committed = || fs::read_to_string(site.path("committed")).unwrap_or_default();
        until("rows are committed on a", || committed().matches("127.0.0.2").count() >= 10);

        site.plugin_reads("2/2", "2/2");
        site.run("drain a --timeout 60s");
        until("rows are committed on b", || committed().matches("127.0.0.3").count() >= 3);
        let acknowledged = committed();
        let found = site.berth(&["exec", "job/client", "--", "psql", "-Atc", "select n from rows"]);
        for row in acknowledged.lines().filter_map(|line| line.split_once('|')).map(|(row, _)| row) {
            assert!(found.lines().any(|line| line == row), "row {row} is lost");
        }
    }
}
