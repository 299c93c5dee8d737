//! Settings, which are parsed but never used to open anything.

use rucx::{Config, ErrorKind};

/// Sets the variable that the first byte picks to the rest. A refusal names it, and changes nothing.
pub fn set(bytes: &[u8]) {
    let Some((&pick, value)) = bytes.split_first() else { return };
    let names: Vec<_> = Config::variables().collect();
    let (name, value) = (names[usize::from(pick) % names.len()], String::from_utf8_lossy(value));
    let mut config = Config::default();
    if let Err(error) = config.set(name, &value) {
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(name), "{error}");
        assert_eq!(format!("{config:?}"), format!("{:?}", Config::default()));
    }
}
