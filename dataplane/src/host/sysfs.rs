//! Reads the small files through which the kernel describes the machine.

use std::fs;
use std::path::{Path, PathBuf};

/// The names in a directory, in order. Empty if it is missing.
pub fn names_in(directory: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|it| it.file_name().into_string().ok()).collect();
    names.sort();
    names
}

/// `None` if the file is missing, or has a word such as `max`.
pub fn number(file: impl AsRef<Path>) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

/// The directories of this process's cgroup for a controller and its ancestors, in version 1 and 2.
pub fn cgroups(root: &Path, controller: &str) -> Vec<PathBuf> {
    let read = |file| fs::read_to_string(root.join(file)).unwrap_or_default();
    let (memberships, mounts) = (read("proc/self/cgroup"), read("proc/self/mountinfo"));
    let names_it = |list: &str| list.split(',').any(|name| name == controller);
    let mut found = Vec::new();
    for mount in mounts.lines() {
        let fields: Vec<&str> = mount.split(' ').collect();
        let [_, _, _, top, place, .., kind, _, options] = fields[..] else { continue };
        let own = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let version_1 = kind == "cgroup" && names_it(options) && names_it(controllers);
            (version_1 || kind == "cgroup2" && controllers.is_empty()).then_some(Path::new(path))
        });
        if let Some(own) = own.and_then(|own| own.strip_prefix(top).ok()) {
            let place = root.join(place.trim_start_matches('/'));
            found.extend(own.ancestors().map(|ancestor| place.join(ancestor)));
        }
    }
    found
}
