//! The limits of `docs/limits.md` that only a real process shows.

use std::process::{Command, Stdio};

use crate::cli_fixture::BERTH;
use crate::support::https::{request, token_of};
use crate::support::site::Site;

/// The most memory that `berth validate` held for this file, in MiB, and what it complained of.
fn validate(text: &str) -> (i64, String) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("file.yaml");
    let complaints = folder.path().join("stderr");
    std::fs::write(&file, text).unwrap();
    let mut command = Command::new(BERTH);
    command.arg("validate").arg(&file).stdout(Stdio::null()).stderr(std::fs::File::create(&complaints).unwrap());
    #[allow(clippy::zombie_processes, reason = "wait4 reaps it")]
    let pid = command.spawn().unwrap().id() as libc::pid_t;
    let mut status = 0;
    // SAFETY: `rusage` is plain numbers, and both pointers are to live variables.
    let usage = unsafe {
        let mut usage = std::mem::zeroed::<libc::rusage>();
        assert_eq!(libc::wait4(pid, &mut status, 0, &mut usage), pid);
        usage
    };
    assert!(libc::WIFEXITED(status));
    (usage.ru_maxrss >> 10, std::fs::read_to_string(complaints).unwrap())
}

fn volumes(count: usize) -> String {
    let volume =
        |n| format!("---\napiVersion: berth.dev/v1\nkind: Volume\nmetadata:\n  name: v{n}\nspec:\n  plugin: p\n");
    (0..count).map(volume).collect()
}

#[test]
fn reading_a_file_takes_at_most_256_mib() {
    let job = "apiVersion: berth.dev/v1\nkind: Job\nmetadata: {name: a}\nspec:\n  tasks:\n  - name: a\n    command:\n";
    let too_many = "limit of 256 MiB";
    let cases: [(&dyn Fn() -> String, &str); 9] = [
        (&|| volumes(20_000), ""),
        (&|| volumes(150_000), too_many),
        (&|| format!("[{}a]", "a,".repeat(7 << 20)), too_many),
        (&|| format!("[{}]", "a: b,".repeat(3 << 20)), too_many),
        (&|| "- a\n".repeat(800_000), "the rest was not checked"),
        (&|| format!("{job}{}", "    - a\n".repeat(800_000)), "larger than the limit"),
        (&|| format!("{job}{}", "    - a: b\n".repeat(90_000)), "expected a string"),
        (&|| format!("{job}    - {}\n", "a".repeat(15 << 20)), "larger than the limit"),
        (&|| "#".repeat((16 << 20) + 1), "limit of 16 MiB"),
    ];
    for (number, (text, complaint)) in cases.into_iter().enumerate() {
        let (mebibytes, said) = validate(&text());
        println!("case {number}: {mebibytes} MiB");
        assert!(mebibytes <= 256, "case {number} took {mebibytes} MiB");
        assert!(said.contains(complaint) && said.is_empty() == complaint.is_empty(), "case {number}: {said:.500}");
    }
}

#[test]
fn http1_headers_past_64_kib_are_refused() {
    let mut site = Site::new();
    site.controller("c", &[]);
    let token = token_of(&site.kubeconfig);
    for (bytes, status) in [(60_000, 200), (66_000, 431), (100_000, 431)] {
        // A token is read up to the end of its line, so another header can follow it.
        let padded = format!("{token}\r\nX-Padding: {}", "a".repeat(bytes));
        assert_eq!(request(&site.kubeconfig, Some(&padded), "GET /version").status, status, "{bytes}");
    }
}
