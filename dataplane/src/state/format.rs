//! What the files have in common. `docs/internals/formats.md` describes the format, and a test pins it.
//!
//! All is little-endian words of 8 bytes.

use std::fs::File;
use std::os::unix::fs::FileExt;

pub const HEADER: &str = "header";
pub const JOURNAL: &str = "journal";
const TABLE: &str = ".table";

pub fn table_file(table: &str) -> String {
    format!("{table}{TABLE}")
}

pub fn is_table(name: &str) -> bool {
    name.ends_with(TABLE)
}

pub fn is_state(name: &str) -> bool {
    name == HEADER || name == JOURNAL || is_table(name)
}

/// Why a file is not believed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Damage(String);

impl Damage {
    pub fn new(cause: impl ToString) -> Self {
        Self(cause.to_string())
    }
}

/// The secret of the tables' hash. It starts every checksum too, so that the files of two
/// directories can't be mixed.
#[derive(Clone, Copy)]
pub struct HashKey(pub [u64; 3]);

impl HashKey {
    pub fn checksum(self, bytes: &[u8]) -> u32 {
        let mut crc = crc32fast::Hasher::new();
        crc.update(&to_bytes(&self.0));
        crc.update(bytes);
        crc.finalize()
    }

    /// The words, and one more with their checksum.
    pub fn seal(self, words: &[u64]) -> Vec<u8> {
        let mut bytes = to_bytes(words);
        bytes.extend(u64::from(self.checksum(&bytes)).to_le_bytes());
        bytes
    }

    pub fn unseal<const N: usize>(self, file: &File, offset: u64) -> Result<[u64; N], Damage> {
        let words = read_words(file, offset)?;
        let [checksum] = read_words(file, offset + 8 * N as u64)?;
        let is_whole = checksum == u64::from(self.checksum(&to_bytes(&words)));
        is_whole.then_some(words).ok_or(Damage::new("a checksum is wrong"))
    }
}

fn to_bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

pub fn read(file: &File, offset: u64, bytes: &mut [u8]) -> Result<(), Damage> {
    file.read_exact_at(bytes, offset).map_err(|error| match error.kind() {
        std::io::ErrorKind::UnexpectedEof => Damage::new("it is cut short"),
        _ => Damage::new(error),
    })
}

pub fn read_words<const N: usize>(file: &File, offset: u64) -> Result<[u64; N], Damage> {
    let mut words = [[0; 8]; N];
    read(file, offset, words.as_flattened_mut())?;
    Ok(words.map(u64::from_le_bytes))
}
