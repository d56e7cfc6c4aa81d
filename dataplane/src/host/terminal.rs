//! The settings of the terminal on standard input.

#![allow(unsafe_code)]

/// Dropping this puts them back, for a process that may end while a prompt has changed them.
pub struct Saved(libc::termios);

pub fn save() -> Option<Saved> {
    // SAFETY: the structure is plain data, and the call writes only within it.
    unsafe {
        let mut settings = std::mem::zeroed();
        (libc::tcgetattr(libc::STDIN_FILENO, &mut settings) == 0).then(|| Saved(settings))
    }
}

impl Drop for Saved {
    fn drop(&mut self) {
        // SAFETY: the call only reads the structure.
        unsafe { libc::tcsetattr(libc::STDIN_FILENO, libc::TCSANOW, &self.0) };
    }
}
