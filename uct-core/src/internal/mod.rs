//! What the background threads of rucx's own crates share. It is no part of the interface.

mod epoll;
mod mailbox;
mod thread;

pub use self::{epoll::Epoll, mailbox::Mailbox, thread::Thread};
