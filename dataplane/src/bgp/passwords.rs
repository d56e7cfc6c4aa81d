//! Reads the peers' passwords. They go from here to BIRD's file, and nowhere else.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use sidelane_api::config::BgpPeer;
use sidelane_engine::election::Speaker;

/// The kernel's limit, in bytes.
const LONGEST: usize = 80;
const LARGEST_FILE: u64 = 4096;

/// It has no `Debug`, so that no log can show it.
#[derive(Default)]
pub struct Passwords(BTreeMap<PathBuf, PasswordFile>);

struct PasswordFile {
    /// The last good one, so that a session outlasts a file that is being rewritten.
    password: Option<String>,
    trouble: Option<String>,
}

impl Passwords {
    /// Reads the files again, and tells whether any password has changed.
    pub fn refresh(&mut self, speakers: &[Speaker]) -> bool {
        let (mut before, mut has_changed) = (std::mem::take(&mut self.0), false);
        let peers = speakers.iter().flat_map(|it| &it.network.bgp).flat_map(|bgp| &bgp.peers);
        for path in peers.flat_map(|peer| &peer.password_file) {
            self.0.entry(path.clone()).or_insert_with(|| {
                let old = before.remove(path).and_then(|file| file.password);
                match read(path) {
                    Ok(new) => {
                        has_changed |= old.as_ref() != Some(&new);
                        PasswordFile { password: Some(new), trouble: None }
                    }
                    Err(trouble) => PasswordFile { password: old, trouble: Some(trouble) },
                }
            });
        }
        has_changed
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn of(&self, peer: &BgpPeer) -> Option<&str> {
        self.0.get(peer.password_file.as_ref()?)?.password.as_deref()
    }

    /// Whether the session must not run, since it would have no password.
    pub fn lacks(&self, peer: &BgpPeer) -> bool {
        peer.password_file.is_some() && self.of(peer).is_none()
    }

    pub fn trouble(&self, peer: &BgpPeer) -> Option<String> {
        let trouble = self.0.get(peer.password_file.as_ref()?)?.trouble.as_ref()?;
        let effect = if self.lacks(peer) { "" } else { "keeping the earlier password: " };
        Some(format!("{effect}{trouble}"))
    }
}

fn read(path: &Path) -> Result<String, String> {
    let (name, mut content) = (path.display(), Vec::new());
    // A pipe must not hold up the thread that withdraws routes.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    file.and_then(|file| file.take(LARGEST_FILE).read_to_end(&mut content)).map_err(|error| {
        format!(
            "cannot read the password in {name}: {error}; provide the file, or in Kubernetes a \
             Secret with the entry `password` that the chart's `bgpSecrets` lists"
        )
    })?;
    parse(&content).map_err(|fault| format!("the password in {name} {fault}"))
}

/// A byte order mark, and white space around the password, don't count.
fn parse(content: &[u8]) -> Result<String, &'static str> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(content);
    match text.trim_ascii() {
        _ if is_malformed => Err("is not text; save it as UTF-8"),
        "" => Err("is empty; write the router's password there"),
        text if text.contains(['\n', '\r']) => Err("has several lines; keep only the password"),
        text if text.len() > LONGEST => Err("is longer than 80 bytes; choose a shorter one"),
        // BIRD's strings have no escapes.
        text if text.contains('"') => Err("has a double quote, which BIRD cannot take; remove it"),
        text if text.contains(char::is_control) => Err("has a control character; remove it"),
        text => Ok(text.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_gives_one_password_however_it_was_saved() {
        let utf16 = b"\xff\xfea\0 \0\\\0\r\0\n\0";
        for content in [&b"a \\"[..], b"a \\\n", b"a \\\r\n\r\n", b"\xef\xbb\xbfa \\\r\n", utf16] {
            assert_eq!(parse(content).as_deref(), Ok("a \\"));
        }
        assert!(parse(&[b'x'; LONGEST]).is_ok());
    }

    #[test]
    fn what_would_not_reach_the_router_as_it_is_is_refused() {
        let cases: [(&[u8], _); _] = [
            (b" \n", "empty"),
            (b"a\nb", "lines"),
            (&[b'x'; LONGEST + 1], "80"),
            (b"a\"; }", "quote"),
            (b"a\0b", "control"),
            (b"caf\xe9", "UTF-8"),
        ];
        for (content, word) in cases {
            assert!(parse(content).unwrap_err().contains(word), "{word}");
        }
    }
}
