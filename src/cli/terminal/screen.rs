//! Rows at the foot of a terminal that are redrawn in place, while other lines scroll past above them.

use std::io::{self, Write};

use parking_lot::Mutex;

use super::out::{self, Line};

static SHOWN: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Replaces the rows. It does nothing where output is not redrawn.
pub fn show(lines: &[Line]) {
    if !out::is_styled() {
        return;
    }
    let size = rustix::termios::tcgetwinsize(io::stdout()).ok().filter(|size| size.ws_col > 0 && size.ws_row > 2);
    let (columns, height) = size.map_or((80, 24), |size| (size.ws_col.into(), usize::from(size.ws_row)));
    // A row that wraps or scrolls off could not be erased.
    let rows: Vec<_> =
        lines.iter().take(height - 2).map(|line| line.clone().fitted(columns).render(true) + "\n").collect();
    let mut shown = SHOWN.lock();
    if *shown != rows {
        write(&(erasure(&shown) + &rows.concat()));
        *shown = rows;
    }
}

/// Erases the rows, runs `print`, and draws the rows again below its output.
pub fn above<T>(print: impl FnOnce() -> T) -> T {
    let shown = SHOWN.lock();
    if shown.is_empty() {
        drop(shown);
        return print();
    }
    write(&erasure(&shown));
    let printed = print();
    write(&shown.concat());
    printed
}

fn erasure(rows: &[String]) -> String {
    if rows.is_empty() { String::new() } else { format!("\r\x1b[{}A\x1b[J", rows.len()) }
}

fn write(text: &str) {
    let mut stdout = io::stdout().lock();
    let _ = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush());
}
