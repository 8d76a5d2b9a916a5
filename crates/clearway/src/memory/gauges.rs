//! Exact device-wide peaks, without a counter that streams share.
//!
//! The peak of each figure is split into *shares*, one per stream. While a stream stays within its
//! share the device cannot be at a new peak, so it updates only its own counters, under the lock that
//! it holds anyway. One that overdraws has all shares [settled](settle): it takes unused room from
//! the others, and if there is too little, the peak has really risen.

use super::Class;

pub(super) const ALLOCATIONS: usize = 0;
pub(super) const ALLOCATED_BYTES: usize = 1;
pub(super) const ACTIVE_BLOCKS: usize = 2;
pub(super) const ACTIVE_BYTES: usize = 3;
pub(super) const REQUESTED_BYTES: usize = 4;
pub(super) const FIGURES: usize = 5;

/// The row for both classes together. Each class's own row has that class's index.
pub(super) const ALL: usize = 2;

pub(super) type Row = [i64; FIGURES];
pub(super) type Table = [Row; 3];

/// What one block adds to each figure.
#[inline(always)]
pub(super) fn row(bytes: u64, requested: u64) -> Row {
    [1, bytes as i64, 1, bytes as i64, requested as i64]
}

/// The part of [`row`] that goes when the block is freed, and the part that goes when its work ends.
pub(super) fn split(row: Row) -> (Row, Row) {
    ([row[0], row[1], 0, 0, 0], [0, 0, row[2], row[3], row[4]])
}

/// A whole block moves the figures of a group alike: the two counts, the two sizes, and the request.
const GROUP: [usize; FIGURES] = [0, 1, 0, 1, 2];
const FIRST_OF_GROUP: [usize; 3] = [ALLOCATIONS, ALLOCATED_BYTES, REQUESTED_BYTES];

/// A figure's *room* is its share less its current value. A cache hit and a free update only `least_room`.
#[derive(Debug, Default)]
pub(super) struct Gauges {
    /// For each row, the least room in each group.
    least_room: [[i64; 3]; 3],
    /// Everything ever added, per class and group. It wraps.
    added: [[i64; 3]; 2],
    /// Each figure's room beyond the least of its group.
    more_room: Table,
    share: Table,
}

impl Gauges {
    /// Counts a whole block, and returns whether that overdraws a share.
    #[inline(always)]
    pub(super) fn add(&mut self, class: Class, row: Row) -> bool {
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
    pub(super) fn remove(&mut self, class: Class, row: Row) {
        for (group, amount) in FIRST_OF_GROUP.map(|figure| row[figure]).into_iter().enumerate() {
            self.least_room[class as usize][group] += amount;
            self.least_room[ALL][group] += amount;
        }
    }

    /// Takes away one of the parts that [`split`] gives.
    pub(super) fn remove_part(&mut self, class: Class, part: Row) {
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
    pub(super) fn current(&self, row: usize, figure: usize) -> u64 {
        (self.share[row][figure] - self.room(row, figure)) as u64
    }

    /// This stream's part of the peak, once the shares are settled.
    pub(super) fn share(&self, row: usize, figure: usize) -> u64 {
        self.share[row][figure] as u64
    }

    pub(super) fn added(&self, row: usize, figure: usize) -> u64 {
        let rows = if row == ALL { &self.added[..] } else { &self.added[row..=row] };
        rows.iter().fold(0u64, |sum, row| sum.wrapping_add(row[GROUP[figure]] as u64))
    }

    fn set_room(&mut self, row: usize, figure: usize, room: i64) {
        let mut rooms: Row = std::array::from_fn(|figure| self.room(row, figure));
        self.share[row][figure] += room - std::mem::replace(&mut rooms[figure], room);
        self.set_rooms(row, rooms);
    }

    /// Makes the share the current value.
    pub(super) fn reset_peaks(&mut self) {
        for (row, figure) in cells() {
            self.set_room(row, figure, 0);
        }
    }
}

fn cells() -> impl Iterator<Item = (usize, usize)> {
    (0..=ALL).flat_map(|row| (0..FIGURES).map(move |figure| (row, figure)))
}

/// Leaves no share of a device overdrawn. Half of the room that is left goes to a stream that
/// overdrew, so an idle stream's room dwindles and a busy one's grows.
pub(super) fn settle(all: &mut [&mut Gauges]) {
    for (row, figure) in cells() {
        let Some(debtor) = all.iter().position(|gauges| gauges.room(row, figure) < 0) else { continue };
        let rooms = || all.iter().map(|gauges| gauges.room(row, figure));
        let (spare, mut left) = (rooms().map(|room| room.max(0)).sum::<i64>(), rooms().sum::<i64>().max(0));
        let kept = (left / 2) as f64 / spare.max(1) as f64;
        for gauges in all.iter_mut() {
            let room = ((gauges.room(row, figure).max(0) as f64 * kept) as i64).min(left);
            gauges.set_room(row, figure, room);
            left -= room;
        }
        all[debtor].set_room(row, figure, left);
    }
}
