//! Arguments and output. It has no rules of its own, so no client can skip one by not being `berth`.

mod arguments;
mod commands;
mod connect;
#[cfg(test)]
mod manual;
mod select;
mod terminal;

pub use arguments::main;
