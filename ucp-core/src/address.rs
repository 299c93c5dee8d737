//! A worker's address.

use crate::{
    Result,
    context::ContextId,
    envelope::{self, Entry, Kind},
};

pub(crate) struct Address<'a> {
    pub(crate) context: ContextId,
    /// The longest public message that the worker takes.
    pub(crate) max_message: usize,
    pub(crate) entries: Vec<Entry<'a>>,
}

impl<'a> Address<'a> {
    pub(crate) fn pack(&self) -> Result<Vec<u8>> {
        let mut body =
            [self.context.bits(), self.max_message as u64].map(u64::to_le_bytes).concat();
        body.push(self.entries.len() as u8);
        self.entries.iter().for_each(|entry| entry.write(&mut body));
        envelope::seal(Kind::Address, &body)
    }

    pub(crate) fn unpack(bytes: &'a [u8]) -> Result<Self> {
        let mut reader = envelope::open(Kind::Address, bytes)?;
        let context = ContextId::read(&mut reader)?;
        let max_message = reader.u64()? as usize;
        Ok(Self { context, max_message, entries: Entry::read_all(reader)? })
    }
}
