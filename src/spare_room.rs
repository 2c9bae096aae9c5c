//! A burst can leave a hash table with room for every record, which is memory that a growing cluster needs.

/// Whether to shrink a table. One that has just been shrunk is about half full or more, so many entries must come or go
/// before it is moved again.
pub fn is_wasted(capacity: usize, entries: usize) -> bool {
    const KEPT: usize = 2048;
    capacity > 3 * entries.max(KEPT)
}
