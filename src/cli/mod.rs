//! Arguments and output. The cluster's rules are not enforced here, so that they hold for every client and not only for
//! `berth`.

mod arguments;
mod commands;
mod connect;
mod flag_order;
#[cfg(test)]
mod manual;
mod select;
mod terminal;

pub use arguments::main;
