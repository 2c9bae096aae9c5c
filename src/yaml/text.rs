//! From the bytes that an editor saved to text with plain line ends.

use super::{Error, Place};

/// Reads UTF-8 or UTF-16, with or without a byte-order mark.
pub fn decode(bytes: &[u8]) -> Result<String, Error> {
    let text = match bytes {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => return Err(unreadable("", "is UTF-32")),
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(bytes, u16::from_be_bytes)?,
        _ => match bytes.utf8_chunks().next() {
            Some(chunk) if !chunk.invalid().is_empty() => return Err(unreadable(chunk.valid(), "is not UTF-8")),
            chunk => chunk.map(|chunk| chunk.valid().to_owned()).unwrap_or_default(),
        },
    };
    // Files joined with `cat` have a mark at the start of each.
    let text =
        text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n").replace("\n\u{feff}", "\n");
    // The parser would take a NUL for the end of the file, and drop the rest unseen.
    match text.split_once('\0') {
        Some((before, _)) => Err(unreadable(before, "has a NUL byte")),
        None => Ok(text),
    }
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, Error> {
    let (pairs, odd) = bytes.as_chunks();
    let mut text = String::new();
    for character in char::decode_utf16(pairs.iter().copied().map(unit)) {
        text.push(character.map_err(|_| unreadable(&text, "is damaged UTF-16"))?);
    }
    if odd.is_empty() { Ok(text) } else { Err(unreadable(&text, "is UTF-16 that ends in half a character")) }
}

fn unreadable(before: &str, fault: &str) -> Error {
    Error::new(Place::after(before), format!("the text {fault}; save the file as UTF-8"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_encoding_reads_the_same() {
        let saved = "a: é\r\nb: 2\r\n";
        let marked = format!("\u{feff}{saved}");
        for text in [saved, &marked] {
            let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [text.as_bytes(), &little, &big] {
                assert_eq!(decode(bytes).unwrap(), "a: é\nb: 2\n");
            }
        }
    }

    #[test]
    fn a_byte_that_is_not_text_is_located() {
        assert_eq!(decode(b"a: 1\nb: caf\xe9\n").unwrap_err().place, Place { line: 2, column: 7 });
        assert_eq!(decode(b"a: 1\n\0b: 2\n").unwrap_err().place, Place { line: 2, column: 1 });
    }
}
