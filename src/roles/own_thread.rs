//! A thread for tasks that work on the same memory under the same locks.

use tokio::runtime::{Builder, Handle, Runtime};

/// Dropping it ends its tasks, without waiting for them.
pub struct OwnThread {
    pub handle: Handle,
    runtime: Option<Runtime>,
}

impl OwnThread {
    pub fn start(name: &str) -> std::io::Result<Self> {
        let runtime = Builder::new_multi_thread().worker_threads(1).thread_name(name).enable_all().build()?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime) })
    }
}

impl Drop for OwnThread {
    fn drop(&mut self) {
        // A plain drop would block, which a task must not do.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
