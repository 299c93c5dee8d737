//! A message that no receive has taken yet.

use uct_core::View;

use crate::protocol::{InPlace, IncomingOffer, Store, credit::cost};

pub(crate) struct Unexpected {
    pub(crate) tag: u64,
    pub(crate) contents: Contents,
}

/// Where its data are.
pub(crate) enum Contents {
    Copied(Vec<u8>),
    /// Peers can write there, so they are only ever viewed.
    InPlace(Box<InPlace>),
    Offered(Box<IncomingOffer>),
}

impl Contents {
    /// The data, or the offer that has to be answered for them.
    #[inline]
    pub(crate) fn data(&self) -> Result<View<'_>, &IncomingOffer> {
        match self {
            Self::Copied(bytes) => Ok(bytes[..].into()),
            Self::InPlace(data) => Ok(data.view()),
            Self::Offered(offer) => Err(offer),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.data().map_or_else(|offer| offer.len, |data| data.len())
    }

    /// What they count for in the store.
    pub(super) fn cost(&self) -> u64 {
        cost(self.data().map_or_else(|offer| offer.brought.len(), |data| data.len()))
    }

    /// Gives their memory back, once they have been received.
    #[inline(always)]
    pub(crate) fn recycle(self, store: &mut Store) {
        match self {
            Self::Copied(bytes) => store.buffers.give(bytes),
            Self::InPlace(_) => {}
            Self::Offered(offer) => store.buffers.give(offer.brought),
        }
    }
}
