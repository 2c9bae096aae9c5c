//! The rules of `docs/architecture.md` on what may import what, checked against the source text.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// A file's module path, such as `["agent", "decide", "task"]`.
type Module = Vec<String>;

fn source_root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// The code of every module, without comments, strings and tests.
fn sources() -> BTreeMap<Module, String> {
    let mut sources = BTreeMap::new();
    let mut folders = vec![source_root()];
    while let Some(folder) = folders.pop() {
        for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() {
                folders.push(path);
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                let relative = path.strip_prefix(source_root()).unwrap().with_extension("");
                let mut module: Module = relative.iter().map(|part| part.to_str().unwrap().to_owned()).collect();
                module.retain(|part| part != "mod");
                if !module.iter().any(|part| part.ends_with("tests")) {
                    sources.insert(module, code_of(&std::fs::read_to_string(path).unwrap()));
                }
            }
        }
    }
    sources
}

fn code_of(text: &str) -> String {
    let before_tests = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let lines = before_tests.lines().filter(|line| !line.trim_start().starts_with("//"));
    lines.flat_map(|line| line.split('"').step_by(2).chain(["\n"])).collect()
}

/// Every path that begins with `crate::` or `super::`, made absolute, with `{a, b}` spelled out.
fn paths_in(module: &Module, code: &str) -> BTreeSet<Module> {
    let is_in_path = |character: char| character.is_alphanumeric() || "_:".contains(character);
    let mut paths = BTreeSet::new();
    for (start, _) in code.match_indices("crate::").chain(code.match_indices("super::")) {
        if code[..start].ends_with(is_in_path) || code[..start].ends_with("pub(in ") {
            continue;
        }
        let rest = &code[start..];
        let (stem, after) = rest.split_at(rest.find(|character| !is_in_path(character)).unwrap());
        let list = after.strip_prefix('{').map_or("", |list| list.split('}').next().unwrap());
        for leaf in list.split(',').map(str::trim).filter(|leaf| list.is_empty() || !leaf.is_empty()) {
            let mut path = module.clone();
            for segment in format!("{stem}{leaf}").split("::") {
                match segment {
                    "crate" => path.clear(),
                    "super" => path.truncate(path.len() - 1),
                    name => path.push(name.to_owned()),
                }
            }
            paths.insert(path);
        }
    }
    paths
}

/// The files that each file imports from. What a `mod.rs` passes on counts as its own, and so does each file below it.
fn imports(sources: &BTreeMap<Module, String>) -> BTreeMap<&Module, BTreeSet<&Module>> {
    let file_of =
        |path: &Module| sources.keys().filter(|module| path.starts_with(module)).max_by_key(|module| module.len());
    let mut imports = BTreeMap::new();
    for (module, code) in sources {
        let mut files: BTreeSet<_> = paths_in(module, code).iter().filter_map(file_of).collect();
        files.extend(sources.keys().filter(|child| child[..child.len() - 1] == module[..]));
        files.remove(module);
        imports.insert(module, files);
    }
    imports
}

#[test]
fn a_folder_imports_only_those_listed_above_it_in_lib_rs() {
    let sources = sources();
    let lib = &sources[&vec!["lib".to_owned()]];
    let order: Vec<_> = lib
        .lines()
        .filter_map(|line| line.trim_start_matches("pub ").strip_prefix("mod ")?.strip_suffix(';'))
        .collect();
    let rank = |module: &Module| order.iter().position(|folder| *folder == module[0]);
    let mut checked = 0;
    for (module, imported) in imports(&sources).into_iter().filter(|(module, _)| rank(module).is_some()) {
        for other in imported {
            assert!(rank(other) <= rank(module), "{} imports {}", module.join("/"), other.join("/"));
            checked += 1;
        }
    }
    assert!(checked > 500, "only {checked} imports were found");
}

#[test]
fn decisions_use_no_io_no_clock_and_no_async() {
    const FORBIDDEN: [&str; 18] = [
        "async",
        "await",
        "tokio",
        "futures",
        "Instant",
        "SystemTime",
        "now_utc",
        "Zoned",
        "fs",
        "io",
        "net",
        "process",
        "thread",
        "rustix",
        "libc",
        "tracing",
        "println",
        "fastrand",
    ];
    const PURE_FOLDERS: [&str; 5] = ["api", "view", "words", "fair_queue", "spare_room"];
    let sources = sources();
    for folder in [&["reconcile"][..], &["agent", "decide"]] {
        let is_inside = |module: &Module| module.len() >= folder.len() && module[..folder.len()] == *folder;
        let files: Vec<_> = sources.iter().filter(|(module, _)| is_inside(module)).collect();
        assert!(files.len() > 10, "{folder:?} was not found");
        for (module, code) in files {
            let file = module.join("/");
            let mut words = code.split(|character: char| !character.is_alphanumeric() && character != '_');
            assert_eq!(words.find(|word| FORBIDDEN.contains(word)), None, "in {file}");
            assert!(!code.contains("::now()") && !code.contains("std::env"), "{file} reads a clock or the environment");
            for path in paths_in(module, code) {
                assert!(
                    is_inside(&path) || PURE_FOLDERS.contains(&path[0].as_str()),
                    "{file} imports {}",
                    path.join("::")
                );
            }
        }
    }
}

#[test]
fn the_files_of_the_agent_and_the_leader_do_not_import_each_other_in_a_ring() {
    let sources = sources();
    let mut remaining = imports(&sources);
    remaining.retain(|module, _| ["agent", "leader"].contains(&module[0].as_str()));
    assert!(remaining.len() > 40, "the files were not found");
    // Taking away each file that imports nothing that remains leaves only the rings, and what leads to them.
    while let Some(leaf) =
        remaining.keys().copied().find(|module| remaining[module].iter().all(|other| !remaining.contains_key(other)))
    {
        remaining.remove(leaf);
    }
    let files: Vec<_> = remaining.keys().map(|module| module.join("/")).collect();
    assert!(files.is_empty(), "there is a ring among {files:?}");
}
