//! Compiles `proto/` with protox, which needs no protoc.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut files = Vec::new();
    for entry in std::fs::read_dir("proto")? {
        files.push(entry?.path());
    }
    files.sort();
    tonic_prost_build::configure().btree_map(".").compile_fds(protox::compile(files, ["proto"])?)?;
    Ok(())
}
