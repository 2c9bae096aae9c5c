//! From the bytes that an editor saved to text with plain line ends.

use super::{Error, Place};

/// Reads UTF-8, or UTF-16 that begins with a byte-order mark.
pub fn decode(bytes: &[u8]) -> Result<String, Error> {
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(bytes);
    if is_damaged {
        let before = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        return Err(unreadable(before, &format!("is not {}", encoding.name())));
    }
    // Files that were joined with `cat` have a byte-order mark at the start of each part.
    let text =
        text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n").replace("\n\u{feff}", "\n");
    // The parser would take a NUL for the end of the file, and drop the rest unseen.
    match text.split_once('\0') {
        Some((before, _)) => {
            Err(unreadable(before, "has a NUL byte, as UTF-32 does, and UTF-16 without a byte-order mark"))
        }
        None => Ok(text),
    }
}

fn unreadable(before: &str, fault: &str) -> Error {
    Error::new(Place::after(before), format!("the text {fault}; save the file as UTF-8"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAVED: &str = "a: é\r\nb: 2\r\n";

    fn utf16(text: &str) -> [Vec<u8>; 2] {
        [u16::to_le_bytes, u16::to_be_bytes].map(|order| text.encode_utf16().flat_map(order).collect())
    }

    #[test]
    fn every_usual_encoding_reads_the_same() {
        let marked = format!("\u{feff}{SAVED}");
        let [little, big] = utf16(&marked);
        for bytes in [SAVED.as_bytes(), marked.as_bytes(), &little, &big] {
            assert_eq!(decode(bytes).unwrap(), "a: é\nb: 2\n");
        }
    }

    #[test]
    fn any_other_encoding_is_refused_with_its_cause() {
        let complaint = |bytes: &[u8]| decode(bytes).unwrap_err().message;
        for unmarked in utf16("a: 1\n") {
            assert!(complaint(&unmarked).contains("UTF-16 without a byte-order mark"));
        }
        for unmarked in utf16(SAVED) {
            assert_eq!(complaint(&unmarked), "the text is not UTF-8; save the file as UTF-8");
        }
        let utf32: Vec<u8> = "\u{feff}a: 1\n".chars().flat_map(|c| u32::from(c).to_le_bytes()).collect();
        assert!(complaint(&utf32).contains("UTF-32"));
        assert_eq!(complaint(b"\xff\xfea\0:"), "the text is not UTF-16LE; save the file as UTF-8");
    }

    #[test]
    fn a_byte_that_is_not_text_is_located() {
        assert_eq!(decode(b"a: 1\nb: caf\xe9\n").unwrap_err().place, Place { line: 2, column: 7 });
        assert_eq!(decode(b"a: 1\n\0b: 2\n").unwrap_err().place, Place { line: 2, column: 1 });
    }
}
