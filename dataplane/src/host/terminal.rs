//! The settings of the terminal on standard input.

use rustix::stdio::stdin;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr};

/// Dropping this puts them back, for a process that may end while a prompt has changed them.
pub struct SavedTerminal(Termios);

pub fn save() -> Option<SavedTerminal> {
    tcgetattr(stdin()).ok().map(SavedTerminal)
}

impl Drop for SavedTerminal {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}
