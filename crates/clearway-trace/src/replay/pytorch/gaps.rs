//! Finds the lowest gap of an expandable segment that may have room for a block.

/// For each page at which a gap begins, a bound on the room around it. It is a tree of maxima, in a heap's order.
#[derive(Default)]
pub(super) struct Bounds(Vec<u64>);

impl Bounds {
    pub(super) fn set(&mut self, page: usize, bytes: u64) {
        let leaves = self.0.len() / 2;
        if page >= leaves {
            let old = std::mem::replace(&mut self.0, vec![0; 2 * (page + 1).next_power_of_two()]);
            old[leaves..].iter().enumerate().for_each(|(page, &bytes)| self.set(page, bytes));
        }
        let (mut at, mut most) = (self.0.len() / 2 + page, bytes);
        while at > 0 && std::mem::replace(&mut self.0[at], most) != most {
            (at, most) = (at / 2, most.max(self.0[at ^ 1]));
        }
    }

    pub(super) fn first_of_at_least(&self, bytes: u64) -> Option<usize> {
        let (leaves, mut at) = (self.0.len() / 2, 1);
        self.0.get(1).filter(|&&most| most >= bytes)?;
        while at < leaves {
            at = 2 * at + usize::from(self.0[2 * at] < bytes);
        }
        Some(at - leaves)
    }
}
