//! Imports in `src` point only down the list of layers.

use std::{fs, path::Path};

/// From the top. The last five are single files, which every folder may use.
const LAYERS: [&str; 15] = [
    "api",
    "runtime",
    "engine",
    "endpoint",
    "protocol",
    "link",
    "request",
    "memory",
    "wire",
    "sync",
    "trace",
    "error",
    "ids",
    "fifo",
    "idle_capacity",
];

/// The words and punctuation of some source, without its comments.
fn tokens(source: &str) -> Vec<&str> {
    let is_letter = |c: char| c.is_alphanumeric() || c == '_';
    let mut tokens = Vec::new();
    for mut rest in source.lines().filter(|line| !line.trim_start().starts_with("//")) {
        while let Some(first) = rest.chars().next() {
            let word_len = rest.find(|c| !is_letter(c)).unwrap_or(rest.len());
            let len = if rest.starts_with("::") { 2 } else { word_len.max(first.len_utf8()) };
            tokens.extend((!first.is_whitespace()).then_some(&rest[..len]));
            rest = &rest[len..];
        }
    }
    tokens
}

/// What a path names first: one name, or one for each entry in braces.
fn first_names<'a>(path: &[&'a str]) -> Vec<&'a str> {
    let (mut names, mut nesting) = (Vec::new(), 0);
    for pair in path.windows(2) {
        nesting += i32::from(pair[0] == "{") - i32::from(pair[0] == "}");
        match pair {
            _ if nesting == 0 => break,
            ["{" | ",", name] if nesting == 1 && *name != "}" => names.push(*name),
            _ => {}
        }
    }
    if path[0] == "{" { names } else { vec![path[0]] }
}

/// What a module that is `depth` below the crate's root names there.
fn names_at_the_root(source: &str, depth: usize) -> Vec<&str> {
    let (tokens, mut names) = (tokens(source), Vec::new());
    // The nesting of braces, and that at which each module in this file was opened.
    let (mut nesting, mut modules) = (0, Vec::new());
    for at in 0..tokens.len() {
        let rest = &tokens[at..];
        let climbs = rest.chunks(2).take_while(|pair| *pair == ["super", "::"]).count();
        match rest {
            ["crate", "::", path @ ..] => names.extend(first_names(path)),
            ["super", ..] if climbs == depth + modules.len() => {
                names.extend(first_names(&rest[2 * climbs..]))
            }
            ["mod", _, "{", ..] => modules.push(nesting),
            ["{", ..] => nesting += 1,
            ["}", ..] => {
                nesting -= 1;
                modules.pop_if(|opened| *opened == nesting);
            }
            _ => {}
        }
    }
    names
}

/// Adds what is wrong with a file, or all in a folder, that is `depth` below the crate's root.
fn check(path: &Path, layer: usize, depth: usize, faults: &mut Vec<String>) {
    if path.is_dir() {
        for child in fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()) {
            check(&child, layer, depth + usize::from(!child.ends_with("mod.rs")), faults);
        }
        return;
    }
    let source = fs::read_to_string(path).unwrap();
    // A name that the root only exports again would hide its layer, so that is a fault too.
    let wrong =
        names_at_the_root(&source, depth).into_iter().filter(|it| !LAYERS[layer..].contains(it));
    faults.extend(wrong.map(|name| format!("{} uses crate::{name}", path.display())));
}

#[test]
fn imports_point_only_down() {
    let mut faults = Vec::new();
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).unwrap();
    for path in entries.map(|entry| entry.unwrap().path()).filter(|it| !it.ends_with("lib.rs")) {
        let layer = LAYERS.iter().position(|&layer| path.file_stem().unwrap() == layer);
        check(&path, layer.unwrap_or_else(|| panic!("{path:?} is no layer")), 1, &mut faults);
    }
    assert!(faults.is_empty(), "each of {LAYERS:?} may use only those after it: {faults:#?}");
}

#[test]
fn every_way_to_name_another_layer_is_seen() {
    let source = "
        /// See [`crate::Documented`].
        use crate::{api::{A, B}, wire::*,};
        use super::{super_visor, Sibling};
        pub(in crate::link) fn f() { super::super::engine::g(); crate::Exported::new() }
        mod tests { use super::super::Sibling; use super::super::super::{runtime, sync}; }
        use super::super::memory;
    ";
    let names = ["api", "wire", "link", "engine", "Exported", "runtime", "sync", "memory"];
    assert_eq!(names_at_the_root(source, 2), names);
}
