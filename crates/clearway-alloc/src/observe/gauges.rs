//! Exact device-wide peaks, without a counter that streams share.
//!
//! The peak of each figure is split into *shares*, one per stream. While a stream stays within its
//! share the device cannot be at a new peak, so it updates only its own counters, under the lock that
//! it holds anyway. One that exceeds has all shares [rebalanced](rebalance): it takes unused room from
//! the others, and if there is too little, the peak has really risen.

use smallvec::SmallVec;

use crate::Class;

pub(crate) const ALLOCATIONS: usize = 0;
pub(crate) const ALLOCATED_BYTES: usize = 1;
pub(crate) const ACTIVE_BLOCKS: usize = 2;
pub(crate) const ACTIVE_BYTES: usize = 3;
pub(crate) const REQUESTED_BYTES: usize = 4;
pub(crate) const FIGURES: usize = 5;

/// The row for both classes together. Each class's own row has that class's index.
pub(crate) const ALL: usize = 2;

pub(crate) type Row = [i64; FIGURES];
pub(crate) type Table = [Row; 3];

/// What one block adds to each figure.
#[inline(always)]
pub(crate) fn row(bytes: u64, requested: u64) -> Row {
    [1, bytes as i64, 1, bytes as i64, requested as i64]
}

/// The part of [`row`] that goes when the block is freed, and the part that goes when its work ends.
pub(crate) fn split(row: Row) -> (Row, Row) {
    ([row[0], row[1], 0, 0, 0], [0, 0, row[2], row[3], row[4]])
}

/// A whole block moves the figures of a group alike: the two counts, the two sizes, and the request.
const GROUP: [usize; FIGURES] = [0, 1, 0, 1, 2];
const FIRST_OF_GROUP: [usize; 3] = [ALLOCATIONS, ALLOCATED_BYTES, REQUESTED_BYTES];

/// A figure's *room* is its share less its current value. A cache hit and a free update only `least_room`.
#[derive(Debug, Default)]
pub(crate) struct Gauges {
    /// For each row, the least room in each group.
    least_room: [[i64; 3]; 3],
    /// Everything ever added, per class and group. It wraps.
    added: [[i64; 3]; 2],
    /// Each figure's room beyond the least of its group.
    more_room: Table,
    share: Table,
}

impl Gauges {
    /// Counts a whole block, and returns whether that exceeds a share.
    #[inline(always)]
    pub(crate) fn add(&mut self, class: Class, row: Row) -> bool {
        let mut signs = 0;
        for (group, amount) in FIRST_OF_GROUP.map(|figure| row[figure]).into_iter().enumerate() {
            self.least_room[class as usize][group] -= amount;
            self.least_room[ALL][group] -= amount;
            signs |= self.least_room[class as usize][group] | self.least_room[ALL][group];
            let added = &mut self.added[class as usize][group];
            *added = added.wrapping_add(amount);
        }
        signs < 0
    }

    /// Takes away a whole block.
    #[inline(always)]
    pub(crate) fn remove(&mut self, class: Class, row: Row) {
        for (group, amount) in FIRST_OF_GROUP.map(|figure| row[figure]).into_iter().enumerate() {
            self.least_room[class as usize][group] += amount;
            self.least_room[ALL][group] += amount;
        }
    }

    /// Takes away one of the parts that [`split`] gives.
    pub(crate) fn remove_part(&mut self, class: Class, part: Row) {
        for row in [class as usize, ALL] {
            self.set_rooms(row, std::array::from_fn(|figure| self.room(row, figure) + part[figure]));
        }
    }

    #[inline(always)]
    fn room(&self, row: usize, figure: usize) -> i64 {
        self.least_room[row][GROUP[figure]] + self.more_room[row][figure]
    }

    fn set_rooms(&mut self, row: usize, rooms: Row) {
        let mut least = [i64::MAX; 3];
        for (group, room) in GROUP.into_iter().zip(rooms) {
            least[group] = least[group].min(room);
        }
        self.least_room[row] = least;
        self.more_room[row] = std::array::from_fn(|figure| rooms[figure] - least[GROUP[figure]]);
    }

    #[inline(always)]
    pub(crate) fn current(&self, row: usize, figure: usize) -> u64 {
        (self.share[row][figure] - self.room(row, figure)) as u64
    }

    /// This stream's part of the peak, once the shares are rebalanced.
    pub(crate) fn share(&self, row: usize, figure: usize) -> u64 {
        self.share[row][figure] as u64
    }

    pub(crate) fn added(&self, row: usize, figure: usize) -> u64 {
        let rows = if row == ALL { &self.added[..] } else { &self.added[row..=row] };
        rows.iter().fold(0u64, |sum, row| sum.wrapping_add(row[GROUP[figure]] as u64))
    }

    fn rooms(&self, row: usize) -> Row {
        std::array::from_fn(|figure| self.room(row, figure))
    }

    /// Changes its shares so that it has these rooms.
    fn give(&mut self, row: usize, rooms: Row) {
        (0..FIGURES).for_each(|figure| self.share[row][figure] += rooms[figure] - self.room(row, figure));
        self.set_rooms(row, rooms);
    }

    /// Counts all that `other` does, and takes its room.
    pub(crate) fn absorb(&mut self, other: &mut Self) {
        for row in 0..=ALL {
            self.give(row, std::array::from_fn(|figure| self.room(row, figure) + other.room(row, figure)));
        }
        other.reset_peaks();
        self.count_in(other, 1);
    }

    /// No longer counts what it has [absorbed](Self::absorb) of `other`.
    pub(crate) fn part_with(&mut self, other: &Self) {
        self.count_in(other, -1);
    }

    fn count_in(&mut self, other: &Self, sign: i64) {
        let shares = self.share.as_flattened_mut().iter_mut().zip(other.share.as_flattened());
        for (own, other) in
            shares.chain(self.added.as_flattened_mut().iter_mut().zip(other.added.as_flattened()))
        {
            *own = own.wrapping_add(other.wrapping_mul(sign));
        }
    }

    /// Makes the share the current value.
    pub(crate) fn reset_peaks(&mut self) {
        (0..=ALL).for_each(|row| self.give(row, [0; FIGURES]));
    }
}

/// Leaves no share of a device exceeded. Half of the room that is left goes to a stream that
/// overdrew, so an idle stream's room dwindles and a busy one's grows.
pub(crate) fn rebalance(all: &mut [&mut Gauges]) {
    for row in 0..=ALL {
        if all.iter().all(|gauges| gauges.least_room[row].iter().all(|&room| room >= 0)) {
            continue;
        }
        let mut rooms: SmallVec<[Row; 8]> = all.iter().map(|gauges| gauges.rooms(row)).collect();
        for figure in 0..FIGURES {
            let Some(debtor) = rooms.iter().position(|rooms| rooms[figure] < 0) else { continue };
            let spare: i64 = rooms.iter().map(|rooms| rooms[figure].max(0)).sum();
            let mut left = rooms.iter().map(|rooms| rooms[figure]).sum::<i64>().max(0);
            let kept = if left == 0 { 0.0 } else { (left / 2) as f64 / spare as f64 };
            for rooms in &mut rooms {
                rooms[figure] = ((rooms[figure].max(0) as f64 * kept) as i64).min(left);
                left -= rooms[figure];
            }
            rooms[debtor][figure] = left;
        }
        all.iter_mut().zip(rooms).for_each(|(gauges, rooms)| gauges.give(row, rooms));
    }
}
