fn main() -> std::process::ExitCode {
    berth::workload::run_helper_if_asked();
    berth::cli::main()
}
