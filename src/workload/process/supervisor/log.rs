//! Writes a run's output in segments of bounded size and number.

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;

use crate::workload::folder::{LOG_SEGMENT_BYTES, LOG_SEGMENTS, TaskFolder};

pub struct Log {
    folder: TaskFolder,
    run: u64,
    segment: u64,
    file: Option<File>,
    length: u64,
}

impl Log {
    pub fn new(folder: TaskFolder, run: u64) -> Self {
        Self { folder, run, segment: 0, file: None, length: 0 }
    }

    /// Output that cannot be stored is dropped: a full disk must not stall the task.
    pub fn write(&mut self, output: &[u8]) {
        if self.length + output.len() as u64 > LOG_SEGMENT_BYTES {
            self.segment += 1;
            self.file = None;
            self.length = 0;
            if let Some(oldest) = self.segment.checked_sub(LOG_SEGMENTS) {
                let _ = fs::remove_file(self.folder.log_segment(self.run, oldest));
            }
        }
        if self.file.is_none() {
            let path = self.folder.log_segment(self.run, self.segment);
            self.file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path).ok();
        }
        if let Some(file) = &mut self.file {
            let _ = file.write_all(output);
            self.length += output.len() as u64;
        }
    }
}
