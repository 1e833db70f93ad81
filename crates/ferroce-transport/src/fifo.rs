//! The queue of the data path. It finds an item with one mask, and numbers its items for good.

use std::ops::{Index, IndexMut};

/// Items in the order that they came, numbered from the first that was ever pushed. It grows only
/// as it is used.
#[derive(Debug, Default)]
pub struct Fifo<T> {
    /// Empty, or a power of two long.
    items: Vec<T>,
    head: u64,
    tail: u64,
}

impl<T: Copy + Default> Fifo<T> {
    /// How many items it has.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.tail.wrapping_sub(self.head) as usize
    }

    /// Whether it has none.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    /// The number that the next item gets.
    #[inline(always)]
    pub fn end(&self) -> u64 {
        self.tail
    }

    /// Adds an item, and gives it back in its place.
    #[inline(always)]
    pub fn push(&mut self, item: T) -> &mut T {
        if self.len() == self.items.len() {
            self.grow();
        }
        self.tail += 1;
        let place = self.slot(self.tail - 1);
        *place = item;
        place
    }

    /// Removes the oldest item.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<&T> {
        (!self.is_empty()).then(|| {
            self.head += 1;
            &*self.slot(self.head - 1)
        })
    }

    /// Removes the oldest `count` items, or all if it has fewer.
    #[inline(always)]
    pub fn discard(&mut self, count: usize) {
        self.head += count.min(self.len()) as u64;
    }

    /// The oldest item.
    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        self.get(0)
    }

    /// The item that has `index` older ones.
    #[inline(always)]
    pub fn get(&self, index: usize) -> Option<&T> {
        (index < self.len()).then(|| &self.items[self.place(self.head + index as u64)])
    }

    /// The item with this number, which must not have been removed, if it has been pushed.
    #[inline(always)]
    pub fn numbered(&self, number: u64) -> Option<&T> {
        (number < self.tail).then(|| &self.items[self.place(number)])
    }

    /// As [`numbered`](Self::numbered).
    #[inline(always)]
    pub fn numbered_mut(&mut self, number: u64) -> Option<&mut T> {
        (number < self.tail).then(|| self.slot(number))
    }

    /// The number of items for which `is_before` holds, given that those come first.
    pub fn partition_point(&self, is_before: impl Fn(&T) -> bool) -> usize {
        let start = self.place(self.head).min(self.items.len());
        let first = &self.items[start..self.items.len().min(start + self.len())];
        let second = &self.items[..self.len() - first.len()];
        first.partition_point(&is_before) + second.partition_point(&is_before)
    }

    /// Keeps only the items for which `keeps` holds. They get new numbers.
    pub fn retain(&mut self, keeps: impl Fn(&T) -> bool) {
        for _ in 0..self.len() {
            self.pop().copied().filter(&keeps).map(|item| self.push(item));
        }
    }

    #[inline(always)]
    fn place(&self, number: u64) -> usize {
        number as usize & self.items.len().wrapping_sub(1)
    }

    #[inline(always)]
    fn slot(&mut self, number: u64) -> &mut T {
        let place = self.place(number);
        &mut self.items[place]
    }

    /// With a copy of all in each half, every number finds its item under the longer mask.
    #[cold]
    fn grow(&mut self) {
        self.items.extend_from_within(..);
        self.items.resize(self.items.len().max(1), T::default());
    }
}

impl<T: Copy + Default> Index<usize> for Fifo<T> {
    type Output = T;

    #[inline]
    fn index(&self, index: usize) -> &T {
        self.get(index).expect("the queue has that many items")
    }
}

impl<T: Copy + Default> IndexMut<usize> for Fifo<T> {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut T {
        self.numbered_mut(self.head + index as u64).expect("the queue has that many items")
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::Fifo;

    #[test]
    fn it_keeps_its_order_while_it_wraps_and_grows() {
        let (mut fifo, mut model) = (Fifo::default(), VecDeque::new());
        for number in 0..1000_u64 {
            assert_eq!(fifo.end(), number);
            model.push_back(*fifo.push(number));
            if number % 7 < 5 {
                assert_eq!(fifo.pop().copied(), model.pop_front());
            }
            assert!(model.iter().all(|number| fifo.numbered(*number) == Some(number)));
            let is_before = |it: &u64| *it + 3 < number;
            assert_eq!(fifo.partition_point(is_before), model.partition_point(is_before));
        }
        fifo.retain(|number| number % 2 == 0);
        model.retain(|number| number % 2 == 0);
        assert!((0..fifo.len()).map(|index| fifo[index]).eq(model));
    }
}
