//! The source has the shape that `docs/architecture.md` describes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::support::project_file;

const TESTS_ONLY: [&str; 3] = ["lives", "plans", "properties"];

type Module = Vec<String>;

/// Each module's path, and its code without comments and tests.
fn modules(folder: &Path, path: &[String], found: &mut BTreeMap<Module, String>) {
    for entry in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let name = entry.file_stem().unwrap().to_str().unwrap();
        let own = [path, &[name.into()]].concat();
        if entry.is_dir() {
            modules(&entry, &own, found);
        } else if entry.extension().is_some_and(|extension| extension == "rs")
            && !TESTS_ONLY.contains(&name)
        {
            let text = std::fs::read_to_string(&entry).unwrap();
            let code = text
                .split(")]\nmod tests {")
                .next()
                .unwrap()
                .lines()
                .filter(|line| !line.trim_start().starts_with("//"));
            found.insert(
                if name == "mod" { path.to_vec() } else { own },
                Vec::from_iter(code).join("\n"),
            );
        }
    }
}

fn source() -> BTreeMap<Module, String> {
    let mut found = BTreeMap::new();
    modules(&project_file("core/src"), &[], &mut found);
    modules(&project_file("src"), &[], &mut found);
    found
}

/// Expands `a::{b, c::d}` into whole paths, and returns what follows it.
fn expand<'a>(mut text: &'a str, mut path: Module, paths: &mut Vec<Module>) -> &'a str {
    loop {
        if let Some(mut rest) = text.strip_prefix('{') {
            while !rest.trim_start().starts_with('}') {
                rest = expand(rest.trim_start(), path.clone(), paths)
                    .trim_start_matches(|c| !matches!(c, ',' | '}'))
                    .trim_start_matches(',');
            }
            return &rest.trim_start()[1..];
        }
        let (name, rest) = text
            .split_at(text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len()));
        match name {
            "crate" => path.clear(),
            "super" => drop(path.pop()),
            _ => path.push(name.into()),
        }
        let Some(rest) = rest.strip_prefix("::") else {
            paths.push(path);
            return rest;
        };
        text = rest;
    }
}

/// Each path that a module names through `crate` or `super`.
fn uses(module: &Module, code: &str) -> Vec<Module> {
    let mut paths = Vec::new();
    for (at, _) in code.match_indices("crate::").chain(code.match_indices("super::")) {
        if !code[..at].ends_with("::") {
            expand(&code[at..], module.clone(), &mut paths);
        }
    }
    paths
}

/// Which modules use which of their siblings.
fn sibling_uses() -> BTreeMap<String, BTreeSet<String>> {
    let source = source();
    let mut edges = BTreeMap::<_, BTreeSet<_>>::new();
    for (module, code) in &source {
        for mut used in uses(module, code) {
            while !used.is_empty() && !source.contains_key(&used) {
                let name = used.pop().unwrap();
                // An item that a parent re-exports belongs to the child that defines it.
                let exports = |line: &&str| {
                    line.split(|c: char| !c.is_alphanumeric()).any(|word| word == name)
                };
                let lines = source.get(&used).into_iter().flat_map(|code| code.lines());
                let child = lines.filter_map(|line| line.strip_prefix("pub use ")).find(exports);
                let child = child.and_then(|line| line.split("::").next());
                used.extend(child.filter(|child| *child != name).map(String::from));
            }
            let (from, to) = (module, &used);
            if let Some(fork) = from.iter().zip(to).position(|(a, b)| a != b) {
                edges.entry(from[..=fork].join("::")).or_default().insert(to[..=fork].join("::"));
            }
        }
    }
    edges
}

#[test]
fn no_modules_form_a_circle() {
    let mut edges = sibling_uses();
    assert!(edges["apply::batch"].contains("apply::plan") && edges["apply"].contains("billing"));
    // Whatever uses nothing that is left cannot be part of a circle.
    while let Some(leaf) =
        edges.keys().find(|from| edges[*from].iter().all(|to| !edges.contains_key(to))).cloned()
    {
        edges.remove(&leaf);
    }
    assert!(edges.is_empty(), "these are in a circle, or use one: {edges:#?}");
}

#[test]
fn each_layer_uses_only_what_it_may() {
    let edges = sibling_uses();
    let users_of =
        |module| Vec::from_iter(edges.keys().filter(|user| edges[*user].contains(module)));
    assert_eq!(users_of("apply"), ["server"], "only the server applies events");
    assert_eq!(users_of("server"), ["cli", "sandbox"], "nothing that it starts stands on it");
    assert_eq!(Vec::from_iter(&edges["jobs"]), ["config", "db", "payload", "replica"]);
    assert_eq!(edges.get("billing"), None, "the rules are pure");
    assert!(!edges["config"].contains("db"));
    let sandbox_users =
        edges.iter().filter(|(_, used)| used.contains("sandbox")).map(|(user, _)| user.as_str());
    assert_eq!(Vec::from_iter(sandbox_users), ["cli", "lib"]);
    let loose =
        project_file("src").read_dir().unwrap().flatten().filter(|entry| entry.path().is_file());
    assert_eq!(loose.count(), 2, "only lib.rs and main.rs stand at the root");
}

#[test]
fn only_providers_know_the_vendors() {
    // The defaults of `config` and `cli` are for the commonest vendor.
    let may_know = ["providers", "model", "sample", "sandbox", "config", "cli"];
    for (module, code) in source().iter().filter(|(module, _)| !may_know.contains(&&*module[0])) {
        let code = code.to_lowercase();
        let named =
            crate::providers::vectors().into_iter().find(|vector| code.contains(&vector.provider));
        assert!(named.is_none(), "{module:?} names a vendor");
    }
}
