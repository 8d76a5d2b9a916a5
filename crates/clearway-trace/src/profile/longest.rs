//! The longest of any number of things, in bounded memory.

/// How many stalls, and how many collectives, the timelines of a job hold.
const KEPT: usize = 100_000;

pub(super) struct Longest<T> {
    items: Vec<(u64, T)>,
    /// Nothing this short can still be among the longest.
    floor: Option<u64>,
}

impl<T> Default for Longest<T> {
    fn default() -> Self {
        Self { items: Vec::new(), floor: None }
    }
}

impl<T> Longest<T> {
    pub(super) fn offer(&mut self, length: u64, make: impl FnOnce() -> T) {
        if Some(length) > self.floor {
            self.items.push((length, make()));
        }
        if self.items.len() == KEPT + KEPT / 4 {
            self.trim();
        }
    }

    pub(super) fn into_items(mut self) -> impl Iterator<Item = T> {
        self.trim();
        self.items.into_iter().map(|(_, item)| item)
    }

    fn trim(&mut self) {
        if self.items.len() > KEPT {
            let (_, first_dropped, _) =
                self.items.select_nth_unstable_by_key(KEPT, |&(length, _)| std::cmp::Reverse(length));
            self.floor = Some(first_dropped.0);
            self.items.truncate(KEPT);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_the_longest_survive() {
        let mut lengths: Vec<_> = (0..3 * KEPT as u64).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut lengths);
        let mut longest = Longest::default();
        lengths.into_iter().for_each(|length| longest.offer(length, || length));
        let kept: Vec<_> = longest.into_items().collect();
        assert_eq!((kept.len(), kept.iter().min()), (KEPT, Some(&(2 * KEPT as u64))));
    }
}
