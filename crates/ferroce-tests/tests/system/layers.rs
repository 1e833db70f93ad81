//! The modules of `ferroce-host` form layers: none needs one that needs it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use ferroce_tests::repository;

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        _ if path.file_stem().is_some_and(|name| name == "tests" || name == "testing") => vec![],
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|word| !word.is_empty())
}

/// The first word of each path from the crate's root.
fn roots(file: &Path) -> Vec<String> {
    let text = fs::read_to_string(file).unwrap();
    let lines = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
    let code: String = lines.filter_map(|line| line.split("//").next()).collect();
    let paths = code.split("crate::").skip(1).flat_map(|path| match path.strip_prefix('{') {
        Some(list) => list.split(';').next().unwrap().split(',').collect(),
        None => vec![path],
    });
    paths.filter_map(|path| words(path).next().map(String::from)).collect()
}

#[test]
fn the_hosts_modules_import_in_no_circle() {
    let root = repository().join("crates/ferroce-host/src");
    let library = fs::read_to_string(root.join("lib.rs")).unwrap();
    // What the root exports stands for the module that it comes from.
    let module_of = |name: String| {
        let mut exports = library.split("pub use ").skip(1).filter_map(|it| it.split(';').next());
        let export = exports.find(|export| words(export).any(|word| word == name));
        export.and_then(|export| words(export).next()).map_or(name, String::from)
    };
    let mut needs = BTreeMap::<String, BTreeSet<String>>::new();
    for file in sources(&root) {
        let top = file.strip_prefix(&root).unwrap().iter().next().unwrap();
        let module = top.to_str().unwrap().trim_end_matches(".rs");
        let others = roots(&file).into_iter().map(module_of).filter(|other| other != module);
        needs.entry(module.into()).or_default().extend(others);
    }
    assert!(needs["registry"].contains("host"), "{needs:?}");
    let is_lowest =
        |all: &BTreeMap<_, _>, it: &BTreeSet<_>| it.iter().all(|it| !all.contains_key(it));
    while let Some((lowest, _)) = needs.iter().find(|(_, others)| is_lowest(&needs, others)) {
        needs.remove(&lowest.clone());
    }
    assert!(needs.is_empty(), "these are in a circle, or above one: {needs:#?}");
}
