//! The shape of the source tree.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// The code of a module and those within it, each with how deep it lies. Comments and tests are left out.
fn code(module: &Path, depth: usize) -> Vec<(usize, String)> {
    if module.is_dir() {
        let inner = |path: PathBuf| code(&path, depth + usize::from(!path.ends_with("mod.rs")));
        return entries(module).into_iter().flat_map(inner).collect();
    }
    let text = fs::read_to_string(module).unwrap_or_default();
    let lines = text.lines().take_while(|line| *line != "mod tests {").filter(|line| !line.trim().starts_with("//"));
    vec![(depth, lines.collect::<Vec<_>>().join("\n"))]
}

/// The names that follow `prefix`, alone or in braces.
fn names_after(code: &str, prefix: &str) -> Vec<String> {
    let word = |text: &str| text.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect();
    let mut names = Vec::new();
    for (at, _) in code.match_indices(prefix).filter(|(at, _)| !code[..*at].ends_with("::")) {
        let (rest, mut depth) = (&code[at + prefix.len()..], 0);
        names.push(word(rest));
        for (at, c) in rest.char_indices() {
            depth += i32::from(c == '{') - i32::from(c == '}');
            match c {
                _ if depth == 0 => break,
                '{' | ',' if depth == 1 => names.push(word(&rest[at + 1..])),
                _ => {}
            }
        }
    }
    names
}

/// The pairs of modules in and below `folder` that name each other. `path` is how the crate names that folder.
fn mutual_imports(folder: &Path, path: &str) -> Vec<String> {
    let name = |module: &Path| module.file_stem().unwrap().to_string_lossy().into_owned();
    let imports = |module: &PathBuf| {
        let of = |(depth, code): (usize, String)| [path, &"super::".repeat(depth + 1)].map(|it| names_after(&code, it));
        (name(module), code(module, 0).into_iter().flat_map(of).flatten().collect())
    };
    let modules: BTreeMap<String, BTreeSet<String>> = entries(folder).iter().map(imports).collect();
    let pairs = modules.iter().flat_map(|(one, all)| all.iter().map(move |other| (one, other)));
    let mutual = pairs.filter(|&(one, other)| one < other && modules.get(other).is_some_and(|all| all.contains(one)));
    let below = entries(folder).into_iter().flat_map(|it| mutual_imports(&it, &format!("{path}{}::", name(&it))));
    mutual.map(|(one, other)| format!("{}: {one} and {other}", folder.display())).chain(below).collect()
}

#[test]
fn no_two_modules_import_each_other() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let single = ["", "bench", "interpose", "shadow"].map(|name| root.join(name));
    let crates: Vec<_> = ["crates", "sim"].iter().flat_map(|name| entries(&root.join(name))).chain(single).collect();
    assert!(crates.len() > 10);
    let found: Vec<_> = crates.iter().flat_map(|folder| mutual_imports(&folder.join("src"), "crate::")).collect();
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn modules_that_do_are_found() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("b")).unwrap();
    for (file, text) in [("a.rs", "use crate::{c, b::Thing};"), ("b/x.rs", "super::super::a::f()"), ("c.rs", "")] {
        fs::write(folder.path().join(file), text).unwrap();
    }
    assert_eq!(mutual_imports(folder.path(), "crate::"), [format!("{}: a and b", folder.path().display())]);
}
