//! The header: the format's version, the hash key, and what ties the entries' times to the machine's.

use std::fs::File;
use std::io;

use sidelane_api::config::Config;

use super::directory::Directory;
use super::format::{self, Damage, HEADER, HashKey};
use super::sys::{self, MappedFile};
use crate::host::random;

pub const VERSION: u64 = 2;
const MAGIC: u64 = u64::from_le_bytes(*b"sidelane");
/// For the parts that are read before the key is known.
const NO_KEY: HashKey = HashKey([0; 3]);

/// The magic and the version, sealed. Every later format must start with these too.
const PREAMBLE: usize = 0;
/// The key and the boot id, sealed.
const IDENTITY: usize = 24;
/// Twice a [`ClockReading`], sealed. They are written in turn, so that one is always whole.
const READINGS: [usize; 2] = [72, 96];
/// The [`FileDigest`] of the configuration file when it was last applied.
const FILE_DIGEST: usize = 120;
const LENGTH: u64 = 128;

/// The engine's clock and the machine's at one moment, in milliseconds. The engine's runs on the
/// CPU's cycles and drifts, so a single epoch wouldn't do.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClockReading {
    pub since_boot: u64,
    pub engine: u64,
}

/// Stands for a configuration's networks and services.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FileDigest(u64);

impl FileDigest {
    pub const NONE: Self = Self(0);

    pub fn hex(self) -> String {
        format!("{:016x}", self.0)
    }

    pub fn of(config: &Config) -> Self {
        let text = serde_json::to_vec(&(&config.networks, &config.services));
        Self(xxhash_rust::xxh3::xxh3_64(&text.expect("its maps have keys that JSON can hold")))
    }
}

#[derive(Clone, Copy)]
pub struct HeaderContents {
    pub version: u64,
    pub key: HashKey,
    pub last_reading: ClockReading,
    pub file_digest: FileDigest,
}

pub enum Unusable {
    Damaged(Damage),
    Newer(u64),
    OtherBoot,
}

impl From<Damage> for Unusable {
    fn from(damage: Damage) -> Self {
        Self::Damaged(damage)
    }
}

impl HeaderContents {
    pub fn fresh() -> Self {
        Self {
            version: VERSION,
            key: HashKey(std::array::from_fn(|_| random::word())),
            last_reading: ClockReading { since_boot: sys::millis_since_boot(), engine: 0 },
            file_digest: FileDigest::NONE,
        }
    }

    pub fn read(file: &File) -> Result<Self, Unusable> {
        let version = match NO_KEY.unseal(file, PREAMBLE as u64)? {
            [MAGIC, version @ 1..=VERSION] => version,
            [MAGIC, version] if version > VERSION => return Err(Unusable::Newer(version)),
            _ => return Err(Damage::new("it is not a header").into()),
        };
        let [key @ .., boot_high, boot_low] = NO_KEY.unseal::<5>(file, IDENTITY as u64)?;
        let key = HashKey(key);
        let readings = READINGS.iter().filter_map(|&offset| key.unseal(file, offset as u64).ok());
        let last_reading = readings
            .map(|[since_boot, engine]| ClockReading { since_boot, engine })
            .max()
            .ok_or(Damage::new("it has lost the time"))?;
        if [boot_high, boot_low] != boot_id() || last_reading.since_boot > sys::millis_since_boot()
        {
            return Err(Unusable::OtherBoot);
        }
        let [file_digest] = format::read_words(file, FILE_DIGEST as u64)?;
        Ok(Self { version, key, last_reading, file_digest: FileDigest(file_digest) })
    }
}

pub struct HeaderFile {
    writer: MappedFile,
    key: HashKey,
    readings: usize,
}

impl HeaderFile {
    pub fn create(directory: &Directory, contents: HeaderContents) -> io::Result<Self> {
        let HeaderContents { key, last_reading, file_digest, .. } = contents;
        let writer = MappedFile::new(&directory.draft(LENGTH)?)?;
        let mut header = Self { writer, key, readings: 0 };
        header.writer.write(PREAMBLE, &NO_KEY.seal(&[MAGIC, VERSION]));
        header.writer.write(IDENTITY, &NO_KEY.seal(&[&key.0[..], &boot_id()].concat()));
        header.note_time(last_reading);
        header.note_file(file_digest);
        directory.commit(HEADER)?;
        Ok(header)
    }

    pub fn reopen(
        directory: &Directory,
        file: &File,
        contents: HeaderContents,
    ) -> io::Result<Self> {
        directory.reserve(file, LENGTH)?;
        // The first reading must not go over the only one that is whole.
        let readings = contents.key.unseal::<2>(file, READINGS[0] as u64).is_ok().into();
        Ok(Self { writer: MappedFile::new(file)?, key: contents.key, readings })
    }

    /// Says that every table is of this release's format. The number and its checksum are one store.
    pub fn note_migrated(&mut self) {
        self.writer.write(PREAMBLE + 8, &NO_KEY.seal(&[MAGIC, VERSION])[8..]);
    }

    pub fn note_time(&mut self, ClockReading { since_boot, engine }: ClockReading) {
        self.writer.write(READINGS[self.readings % 2], &self.key.seal(&[since_boot, engine]));
        self.readings += 1;
    }

    pub fn note_file(&mut self, FileDigest(digest): FileDigest) {
        self.writer.commit(FILE_DIGEST, digest);
    }
}

/// Zeros where the kernel doesn't tell.
fn boot_id() -> [u64; 2] {
    let text = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let id = u128::from_str_radix(&text.trim().replace('-', ""), 16).unwrap_or(0);
    [(id >> 64) as u64, id as u64]
}
