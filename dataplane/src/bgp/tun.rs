//! The system calls that make a tap.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

/// A new tap, which doesn't block, and its interface index.
pub fn create_tap(name: &str) -> io::Result<(File, u32)> {
    let mut options = File::options();
    let file =
        options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
    // SAFETY: the request is plain data, the ioctl writes only within it, and the name's last byte
    // stays zero.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        let room = &mut request.ifr_name[..libc::IFNAMSIZ - 1];
        room.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as libc::c_char);
        request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as libc::c_short;
        if libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &mut request) < 0 {
            return Err(io::Error::last_os_error());
        }
        match libc::if_nametoindex(request.ifr_name.as_ptr()) {
            0 => Err(io::Error::last_os_error()),
            index => Ok((file, index)),
        }
    }
}
