fn main() {
    berth::workload::run_helper_if_asked();
}
