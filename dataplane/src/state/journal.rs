//! The configuration and its ids: everything once, and then each change, so that a change costs
//! what it has and not what the balancer has.
//!
//! The first word has the length of the text that counts, and the text's checksum in its upper
//! half. A change is a line of JSON, and becomes part of the text when that word is written.

use std::fs::File;
use std::io;

use sidelane_engine::Saved;

use super::directory::Directory;
use super::format::{self, Damage, HashKey, JOURNAL};
use super::sys::MappedFile;

const TEXT: usize = 8;
/// The least room for changes. There is as much again as the first line takes, so writing that anew
/// at most doubles their cost.
const ROOM: usize = 128 << 10;

pub struct JournalFile {
    writer: MappedFile,
    length: usize,
    checksum: u32,
}

impl JournalFile {
    /// The sum of all changes.
    pub fn read(file: &File, key: HashKey) -> Result<Saved, Damage> {
        let [word] = format::read_words(file, 0)?;
        let (length, checksum) = (word as u32, (word >> 32) as u32);
        if u64::from(length) > file.metadata().map_err(Damage::new)?.len() {
            return Err(Damage::new("it is cut short"));
        }
        let mut text = vec![0; length as usize];
        format::read(file, TEXT as u64, &mut text)?;
        if key.checksum(&text) != checksum {
            return Err(Damage::new("a checksum is wrong"));
        }
        let mut whole = Saved::default();
        for change in serde_json::Deserializer::from_slice(&text).into_iter() {
            whole.extend(change.map_err(Damage::new)?);
        }
        Ok(whole)
    }

    /// Replaces the journal, in one step.
    pub fn create(directory: &Directory, key: HashKey, line: &[u8]) -> io::Result<Self> {
        let capacity = u32::try_from(2 * line.len() + ROOM).map_err(io::Error::other)?;
        let writer = MappedFile::new(&directory.draft(capacity.into())?)?;
        let mut journal = Self { writer, length: 0, checksum: key.checksum(&[]) };
        journal.write(line);
        directory.commit(JOURNAL)?;
        Ok(journal)
    }

    /// Goes on with a journal that has been read, which takes no new room.
    pub fn reopen(directory: &Directory, file: &File) -> io::Result<Self> {
        let [word] = format::read_words(file, 0).map_err(io::Error::other)?;
        // A copy may have holes.
        directory.reserve(file, file.metadata()?.len())?;
        let (length, checksum) = (word as u32 as usize, (word >> 32) as u32);
        Ok(Self { writer: MappedFile::new(file)?, length, checksum })
    }

    /// Whether there was room.
    pub fn append(&mut self, line: &[u8]) -> bool {
        let fits = TEXT + self.length + line.len() <= self.writer.capacity();
        if fits {
            self.write(line);
        }
        fits
    }

    fn write(&mut self, line: &[u8]) {
        let mut crc = crc32fast::Hasher::new_with_initial(self.checksum);
        crc.update(line);
        self.writer.write(TEXT + self.length, line);
        (self.length, self.checksum) = (self.length + line.len(), crc.finalize());
        self.writer.commit(0, u64::from(self.checksum) << 32 | self.length as u64);
    }
}
