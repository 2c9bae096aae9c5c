//! Prints the figures as the Markdown table of `docs/performance.md`.

use crate::trials::{Amount, Figure};

pub fn print_head(nomad: &str) {
    println!("| What was measured | Berth | {nomad} | Ratio |");
    println!("|---|---:|---:|---:|");
}

pub fn print_rows(of_berth: &[Figure], of_nomad: &[Figure]) {
    for (berth, nomad) in of_berth.iter().zip(of_nomad) {
        let ratio = with_digits(number(berth.amount) / number(nomad.amount), 2);
        println!("| {} | {} | {} | {ratio} |", berth.what, with_unit(berth.amount), with_unit(nomad.amount));
    }
}

fn number(amount: Amount) -> f64 {
    match amount {
        Amount::Time(time) => time.as_secs_f64(),
        Amount::Mebibytes(size) => size,
    }
}

fn with_unit(amount: Amount) -> String {
    match amount {
        Amount::Time(time) if time.as_secs() == 0 => format!("{} ms", with_digits(time.as_secs_f64() * 1000.0, 3)),
        Amount::Time(time) => format!("{} s", with_digits(time.as_secs_f64(), 3)),
        Amount::Mebibytes(size) => format!("{size:.0} MiB"),
    }
}

/// Rounds to so many significant digits, but keeps all those before the point.
fn with_digits(value: f64, digits: u8) -> String {
    let decimals = (f64::from(digits) - 1.0 - value.log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{value:.decimals$}")
}
