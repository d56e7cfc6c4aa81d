//! One file for each table in use: its buckets, and in the file's last bytes its layout.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use sidelane_engine::NeededTable;
use sidelane_engine::table::{Layout, Recover, Recovered, RecoveryError};

use super::directory::Directory;
use super::format::{Damage, HashKey, table_file};
use super::sys::MappedFile;

/// The checksum of the table's name and the four words of its layout, sealed.
const TRAILER: u64 = 48;

/// The size of a table, for messages.
pub fn mebibytes(table: &dyn Recover) -> u64 {
    (8 * table.layout().words).div_ceil(1 << 20)
}

#[derive(Clone, Copy)]
pub struct TableFiles<'a> {
    pub directory: &'a Directory,
    pub key: HashKey,
}

impl TableFiles<'_> {
    /// Moves an empty table into a new file.
    pub fn create(self, name: &str, table: &dyn Recover) -> io::Result<()> {
        self.draft(name, table)?;
        self.directory.commit(&table_file(name))
    }

    fn draft(self, name: &str, table: &dyn Recover) -> io::Result<()> {
        table.move_into(self.blank(name, table)?.as_fd())
    }

    /// A draft that has the table's layout and no entries.
    pub fn blank(self, name: &str, table: &dyn Recover) -> io::Result<File> {
        let Layout { key_words, value_words, words, fingerprint } = table.layout();
        let file = self.directory.draft(8 * words + TRAILER)?;
        let mut writer = MappedFile::new(&file)?;
        let name = self.key.checksum(name.as_bytes()).into();
        let trailer = self.key.seal(&[name, key_words, value_words, words, fingerprint]);
        writer.write(writer.capacity() - trailer.len(), &trailer);
        Ok(file)
    }

    /// Gives the table the entries that its file has, and tells how many. `None` if there is no file
    /// to be believed.
    pub fn take_up(self, needed: &NeededTable) -> Result<Option<usize>> {
        let name = table_file(&needed.name);
        let Some(file) = self.directory.open(&name)? else { return Ok(None) };
        let path = self.directory.path_of(&name);
        let cannot = || format!("cannot map {}; {}", path.display(), self.directory.remedy());
        let (layout, earlier) = match self.recover(needed, &file).with_context(cannot)? {
            Ok(recovered) => recovered,
            Err(damage) => {
                let place = self.directory.set_aside(&[name])?;
                tracing::warn!(
                    "{} is damaged ({damage}) and was set aside in {}; its flows choose their \
                     backends again",
                    path.display(),
                    place.display()
                );
                return Ok(None);
            }
        };
        if layout == needed.table.layout() {
            needed.table.move_into(file.as_fd()).with_context(cannot)?;
            return Ok(Some(earlier.entries));
        }

        // The old file stays until the new one is whole, so a start that is cut short loses nothing.
        self.draft(&needed.name, needed.table).with_context(|| {
            format!(
                "there is no room beside {} for its successor of {} MiB; put `connections` back, or \
                 {}",
                path.display(),
                mebibytes(needed.table),
                self.directory.remedy()
            )
        })?;
        let lost = needed.table.carry_over(&earlier);
        self.directory.commit(&name).with_context(cannot)?;
        if lost > 0 {
            tracing::warn!(
                "{lost} of the {} entries in {} found no room in the new table; raise `connections`",
                earlier.entries,
                needed.name
            );
        }
        Ok(Some(earlier.entries - lost))
    }

    fn recover(
        self,
        needed: &NeededTable,
        file: &File,
    ) -> io::Result<Result<(Layout, Recovered), Damage>> {
        let length = file.metadata()?.len();
        let layout = match self.layout(&needed.name, file, length) {
            Ok(layout) => layout,
            Err(damage) => return Ok(Err(damage)),
        };
        // A copy may have holes.
        self.directory.reserve(file, 8 * layout.words)?;
        match needed.recover(file.as_fd(), layout) {
            Ok(recovered) => Ok(Ok((layout, recovered))),
            Err(RecoveryError::Damaged(cause)) => Ok(Err(Damage::new(cause))),
            Err(RecoveryError::Io(error)) => Err(error),
        }
    }

    fn layout(self, name: &str, file: &File, length: u64) -> Result<Layout, Damage> {
        let start = length.saturating_sub(TRAILER);
        let [named, key_words, value_words, words, fingerprint] = self.key.unseal(file, start)?;
        if named != u64::from(self.key.checksum(name.as_bytes())) || words > start / 8 {
            return Err(Damage::new("it has another table"));
        }
        Ok(Layout { key_words, value_words, words, fingerprint })
    }
}
