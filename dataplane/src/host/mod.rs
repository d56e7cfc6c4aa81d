//! What the machine, and the container around this process, allow.

pub mod cores;
pub mod huge_pages;
pub mod offloads;
pub mod socket_file;
pub mod sys;
