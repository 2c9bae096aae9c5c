//! Sizes and CPU shares.

use std::fmt;
use std::str::FromStr;

/// A number of bytes, such as `10Gi`. It always fits CSI's signed 64 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Size(u64);

const BINARY: [(&str, u64); 6] =
    [("Ei", 1 << 60), ("Pi", 1 << 50), ("Ti", 1 << 40), ("Gi", 1 << 30), ("Mi", 1 << 20), ("Ki", 1 << 10)];
const DECIMAL: [(&str, u64); 6] = [
    ("E", 10u64.pow(18)),
    ("P", 10u64.pow(15)),
    ("T", 10u64.pow(12)),
    ("G", 10u64.pow(9)),
    ("M", 10u64.pow(6)),
    ("k", 1000),
];

impl Size {
    pub fn from_bytes(bytes: u64) -> Self {
        Self(bytes.min(i64::MAX.unsigned_abs()))
    }

    pub const fn bytes(self) -> u64 {
        self.0
    }

    /// The size rounded for people to read, such as `1.5Gi`. `Display` prints it exactly.
    pub fn rounded(self) -> String {
        match BINARY.into_iter().find(|(_, size)| self.0 >= *size) {
            Some((unit, size)) if self.0.is_multiple_of(size) => format!("{}{unit}", self.0 / size),
            Some((unit, size)) => format!("{:.1}{unit}", self.0 as f64 / size as f64),
            None => self.0.to_string(),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let exact =
            BINARY.into_iter().chain(DECIMAL).filter(|(_, size)| self.0 >= *size && self.0.is_multiple_of(*size));
        match exact.max_by_key(|(_, size)| *size) {
            Some((unit, size)) => write!(f, "{}{unit}", self.0 / size),
            None => write!(f, "{}", self.0),
        }
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, unit) = split_unit(text);
        let known = |unit: &str| BINARY.into_iter().chain(DECIMAL).chain([("", 1)]).find(|(name, _)| *name == unit);
        // `GiB` has one meaning; `GB`, `g` and `m` mean different things to different tools.
        let Some((_, scale)) =
            known(unit).or_else(|| unit.strip_suffix('B').filter(|u| u.ends_with('i')).and_then(known))
        else {
            let letter = unit.chars().next().map(|letter| letter.to_ascii_uppercase());
            return Err(
                match letter.filter(|letter| "KMGTPE".contains(*letter) && unit.len() <= 3 && !number.is_empty()) {
                    Some(letter) => {
                        let decimal = if letter == 'K' { 'k' } else { letter };
                        format!(
                            "{text:?} is ambiguous; write {number}{letter}i for powers of 1024, \
                         or {number}{decimal} for powers of 1000"
                        )
                    }
                    None => format!("{text:?} is not a size; write it like 512Mi or 10Gi"),
                },
            );
        };
        match scaled(number, scale) {
            Some(bytes) if i64::try_from(bytes).is_ok() => Ok(Self::from_bytes(bytes as u64)),
            Some(_) => Err(format!("{text:?} is past the limit of 8Ei")),
            None => Err(format!("{text:?} is not a size; write it like 512Mi or 10Gi")),
        }
    }
}

super::spelled_as_text!(Size, "a size such as 10Gi");

/// Processor time in thousandths of a core: `500m` is half a core, `2` is two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cpu(pub u32);

impl fmt::Display for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.0.is_multiple_of(1000) { write!(f, "{}", self.0 / 1000) } else { write!(f, "{}m", self.0) }
    }
}

impl FromStr for Cpu {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let thousandths = match split_unit(text) {
            (number, "") => scaled(number, 1000),
            (number, "m") => scaled(number, 1),
            _ => None,
        };
        thousandths.and_then(|thousandths| u32::try_from(thousandths).ok()).map(Self).ok_or_else(|| {
            format!("{text:?} is not an amount of CPU; write cores like 2 or 0.5, or thousandths like 500m")
        })
    }
}

super::spelled_as_text!(Cpu, "an amount of CPU such as 500m or 2");

fn split_unit(text: &str) -> (&str, &str) {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    (number, unit.trim_start())
}

/// A decimal number times `scale`, rounded up, without passing through floating point.
fn scaled(number: &str, scale: u64) -> Option<u128> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let divisor = 10u128.checked_pow(u32::try_from(fraction.len()).ok()?)?;
    Some(digits.checked_mul(scale.into())?.div_ceil(divisor))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn sizes_read_exactly() {
        let cases =
            [("10Gi", 10 << 30), ("1.5Gi", 3 << 29), ("10 GiB", 10 << 30), ("2G", 2_000_000_000), ("4096", 4096)];
        for (text, bytes) in cases {
            assert_eq!(text.parse::<Size>().unwrap().bytes(), bytes, "{text}");
        }
    }

    #[test]
    fn an_ambiguous_size_is_refused_with_both_readings() {
        assert!("10m".parse::<Size>().unwrap_err().contains("10Mi for powers of 1024, or 10M"));
        assert!("10GB".parse::<Size>().unwrap_err().contains("10Gi for powers of 1024, or 10G"));
        for bad in ["", "Gi", "-1Gi", "1.2.3", "9Ei", "1,5Gi"] {
            assert!(bad.parse::<Size>().is_err(), "{bad}");
        }
    }

    #[test]
    fn cpu_reads_as_cores_or_thousandths() {
        assert_eq!(["2", "0.5", "250m"].map(|text| text.parse::<Cpu>().unwrap().0), [2000, 500, 250]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn quantities_survive_printing(number in 0..1u64 << 22, shift in 0..40u32, thousandths: u32) {
            let size = Size::from_bytes(number << shift);
            prop_assert_eq!(size.to_string().parse(), Ok(size));
            prop_assert_eq!(Cpu(thousandths).to_string().parse(), Ok(Cpu(thousandths)));
        }

        #[test]
        fn whatever_reads_as_a_size_reads_the_same_once_printed(text in "[0-9.]{0,45} ?[KMGkmiBé]{0,3}") {
            if let Ok(size) = text.parse::<Size>() {
                prop_assert_eq!(size.to_string().parse(), Ok(size));
            }
        }
    }
}
