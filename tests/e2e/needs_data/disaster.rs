//! PostgreSQL under pgbench is moved and backed up, and comes back from a bucket after its whole site is destroyed.

use std::fs;

use serde_json::json;

use crate::postgres::search_path;
use crate::support::records::{shell, with};
use crate::support::site::{Site, until};

const SERVER: &str = "
    [ -e data/pg/PG_VERSION ] || initdb --auth=trust -U postgres data/pg
    exec postgres -D data/pg -h 127.0.0.1 -k ''";

const LOAD: &str = "until pgbench -q -i; do sleep 0.2; done; touch $SITE/loaded
    while true; do pgbench -n -c 2 -T 600 || sleep 0.1; done";

/// Notes each row whose commit was acknowledged.
const CLIENT: &str = "
    until psql -c 'create table if not exists rows (n int)'; do sleep 0.2; done
    n=0
    while n=$((n + 1)); do psql -qc \"insert into rows values ($n)\" && echo $n >> $SITE/committed; sleep 0.02; done";

/// pgbench adds each amount to an account, a teller and a branch in one transaction.
const IS_BALANCED: &str =
    "select (select sum(abalance) from pgbench_accounts) = (select sum(delta) from pgbench_history)
    and (select sum(bbalance) from pgbench_branches) = (select sum(delta) from pgbench_history)";

fn run_database(site: &Site, port: u16) -> serde_json::Value {
    let variables = json!({"PATH": search_path(), "PGHOST": "127.0.0.1", "PGPORT": port.to_string(), "PGUSER": "postgres", "SITE": site.path("")});
    let server = json!({
        "env": variables, "user": "65534:65534", "stopSignal": "SIGINT",
        "readiness": {"command": ["pg_isready"]},
        "quiesce": {"before": ["psql", "-c", "CHECKPOINT"]},
        "mounts": [{"template": "data", "path": "data"}],
    });
    let template = json!({"name": "data", "spec": {"plugin": "disks", "capacity": "512Mi", "owner": "65534:65534"}});
    site.job("db", with(shell(SERVER), server), json!({"volumeTemplates": [template]}));
    site.ready("job/db");
    json!({"env": variables})
}

#[test]
#[ignore = "needs data and postgres"]
fn needs_postgres_every_row_from_before_the_backup_outlives_the_site() {
    let mut elsewhere = Site::new();
    let (bucket, port) = (elsewhere.s3(), elsewhere.port("sql"));

    let site = Site::with_local_disks(&["a", "b"]);
    site.repository(&bucket, json!({}));
    site.run("cordon b");
    let variables = run_database(&site, port);
    site.run("uncordon b");
    site.job("load", with(shell(LOAD), variables.clone()), json!({}));
    site.job("client", with(shell(CLIENT), variables), json!({}));
    site.await_file("loaded");
    let committed = || fs::read_to_string(site.path("committed")).unwrap_or_default();
    let await_more_rows = || {
        let before = committed().lines().count();
        until("more rows are committed", || committed().lines().count() > before + 20);
    };

    await_more_rows();
    site.run("move volume/db-data-0 --to-node b");
    assert_eq!(site.allocations("db")[0]["spec"]["node"], "b");
    await_more_rows();
    let before_the_backup = committed();
    site.run("backup volume/db-data-0 --to offsite --name nightly");
    assert_eq!(site.get("backup/nightly")["status"]["consistent"], true);
    drop(site);

    let site = Site::with_local_disks(&["new"]);
    site.repository(&bucket, json!({}));
    site.ready("repository/offsite");
    assert_eq!(site.names("backups"), ["nightly"]);
    site.volume("db-data-0", json!({"capacity": "512Mi", "source": {"backup": "nightly"}}));
    run_database(&site, port);

    let ask = |query: &str| site.berth(&["exec", "job/db", "--", "psql", "-Atc", query]);
    let found = ask("select n from rows");
    for row in before_the_backup.lines() {
        assert!(found.lines().any(|line| line == row), "row {row} is lost");
    }
    assert_eq!(ask(IS_BALANCED), "t\n");
}
