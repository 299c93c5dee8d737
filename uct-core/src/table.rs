//! Per-connection state, found by id in constant time.

use std::marker::PhantomData;

/// A map from small ids, such as [`ConnId`](crate::ConnId), to values. A gap costs one word.
#[derive(Debug)]
pub struct Table<K, T> {
    slots: Vec<Option<Box<T>>>,
    key: PhantomData<fn(K)>,
}

impl<K, T> Default for Table<K, T> {
    fn default() -> Self {
        Self { slots: Vec::new(), key: PhantomData }
    }
}

impl<K: Into<usize>, T> Table<K, T> {
    /// Stores a value, in place of any that the id had.
    pub fn insert(&mut self, id: K, value: T) -> &mut T {
        let index = id.into();
        if index >= self.slots.len() {
            self.slots.resize_with(index + 1, || None);
        }
        self.slots[index].insert(Box::new(value))
    }

    /// The value of an id.
    #[inline]
    pub fn get(&self, id: K) -> Option<&T> {
        self.slots.get(id.into())?.as_deref()
    }

    /// The value of an id, to change.
    #[inline]
    pub fn get_mut(&mut self, id: K) -> Option<&mut T> {
        self.slots.get_mut(id.into())?.as_deref_mut()
    }

    /// Takes the value of an id out.
    pub fn remove(&mut self, id: K) -> Option<T> {
        self.slots.get_mut(id.into())?.take().map(|value| *value)
    }

    /// Every value with the number of its id, in ascending order.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (u32, &mut T)> {
        (0..).zip(&mut self.slots).filter_map(|(id, slot)| Some((id, slot.as_deref_mut()?)))
    }
}
