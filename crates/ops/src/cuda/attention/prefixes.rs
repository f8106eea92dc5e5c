//! Finding the prefixes that sequences share, from their block tables.

use std::ops::Range;

use tailrace_types::BlockId;

/// A shorter stretch would cost more to merge than to read again.
const FEWEST_BLOCKS: usize = 4;

/// Blocks that several tables have in common.
#[derive(Debug, PartialEq, Eq)]
pub struct SharedPrefix {
    /// A range of [`Prefixes::order`].
    pub members: Range<usize>,
    /// Places in their tables. The blocks before these belong to earlier prefixes, which have all the same members.
    pub blocks: Range<usize>,
}

pub struct Prefixes {
    /// The tables' indices, with those that share a prefix side by side.
    pub order: Vec<usize>,
    /// Each comes before those that extend it.
    pub shared: Vec<SharedPrefix>,
}

/// A prefix counts if reading it once saves reading at least `least_saving` blocks.
pub fn find(tables: &[&[BlockId]], least_saving: usize) -> Prefixes {
    let mut order: Vec<usize> = (0..tables.len()).collect();
    order.sort_by_key(|&index| tables[index]);
    let common_length =
        |pair: &[usize]| tables[pair[0]].iter().zip(tables[pair[1]]).take_while(|(a, b)| a == b).count();
    let common: Vec<usize> = order.windows(2).map(common_length).collect();

    let mut shared = Vec::new();
    // Subtrees of the tables' radix tree, each with the number of blocks that earlier prefixes cover.
    let mut subtrees = vec![(0..tables.len(), 0)];
    while let Some((members, mut covered)) = subtrees.pop() {
        if members.len() < 2 {
            continue;
        }
        let gaps = members.start..members.end - 1;
        let depth = common[gaps.clone()].iter().copied().min().unwrap_or(0);
        let length = depth - covered;
        if length >= FEWEST_BLOCKS && gaps.len() * length >= least_saving {
            shared.push(SharedPrefix { members: members.clone(), blocks: covered..depth });
            covered = depth;
        }
        let mut start = members.start;
        for last in gaps.filter(|&gap| common[gap] == depth).chain([members.end - 1]) {
            subtrees.push((start..last + 1, covered));
            start = last + 1;
        }
    }
    Prefixes { order, shared }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tables of each prefix that is found, and its blocks.
    fn groups(tables: &[Vec<Range<BlockId>>], least_saving: usize) -> Vec<(Vec<usize>, Range<usize>)> {
        let tables: Vec<Vec<BlockId>> = tables.iter().map(|runs| runs.iter().cloned().flatten().collect()).collect();
        let Prefixes { order, shared } = find(&tables.iter().map(Vec::as_slice).collect::<Vec<_>>(), least_saving);
        let mut groups: Vec<_> = shared.into_iter().map(|it| (order[it.members].to_vec(), it.blocks)).collect();
        groups.iter_mut().for_each(|(members, _)| members.sort_unstable());
        groups
    }

    #[test]
    fn nested_and_separate_prefixes_are_found_if_they_save_enough() {
        let tables = [
            vec![0..10, 20..28, 90..91],
            vec![50..56, 92..93],
            vec![0..10, 30..32],
            vec![0..10, 20..28],
            vec![70..80, 95..96],
            vec![50..56, 93..94],
        ];
        assert_eq!(groups(&tables, 6), [(vec![1, 5], 0..6), (vec![0, 2, 3], 0..10), (vec![0, 3], 10..18)]);
        assert_eq!(groups(&tables, 9), [(vec![0, 2, 3], 0..10)]);
        assert_eq!(groups(&tables, 21), []);
    }

    #[test]
    fn a_stretch_too_short_for_everyone_joins_the_prefix_of_those_that_go_on() {
        let tables = [vec![0..2, 10..20], vec![0..2, 40..41], vec![0..2, 10..20]];
        assert_eq!(groups(&tables, 1), [(vec![0, 2], 0..12)]);
    }
}
