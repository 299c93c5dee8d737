//! What the fuzz targets share. None of them sends traffic or looks at another process.

pub mod packed;
pub mod puppet;
pub mod settings;

/// Gives all but the first byte to the parser that the first picks.
pub fn one_of(parsers: &[fn(&[u8])], bytes: &[u8]) {
    if let Some((&pick, rest)) = bytes.split_first() {
        parsers[usize::from(pick) % parsers.len()](rest);
    }
}
