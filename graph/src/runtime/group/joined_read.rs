//! A read of several parts, which takes one read on each member that has any of them.

use std::collections::BTreeMap;
use std::time::Duration;

use super::member_buffer;
use super::queue::Queues;
use crate::{Buffer, Device, Readback, Result};

/// The offset of a part in the result, and its length.
type Place = [usize; 2];

pub(super) struct JoinedRead {
    /// Each member's read, and the places of its parts.
    reads: Vec<(Box<dyn Readback>, Vec<Place>)>,
    len: usize,
}

impl JoinedRead {
    pub fn queue(queues: &Queues, parts: &[(&Buffer, usize, usize)]) -> Result<Self> {
        let mut by_member = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
        let mut end = 0;
        for &(from, offset, len) in parts {
            let (member, from) = member_buffer(from)?;
            let (own, places) = by_member.entry(member).or_default();
            own.push((from, offset, len));
            places.push([end, len]);
            end += len;
        }
        let reads = by_member.into_iter().map(|(member, (own, places))| {
            let read = move |device: &dyn Device| {
                device.read_parts(&Vec::from_iter(own.iter().map(|(x, at, len)| (x, *at, *len))))
            };
            Ok((Box::new(queues.request(member, read)?) as _, places))
        });
        Ok(Self { reads: reads.collect::<Result<_>>()?, len: end })
    }
}

impl Readback for JoinedRead {
    fn wait(self: Box<Self>, deadline: Duration) -> Result<Vec<u8>> {
        let mut joined = vec![0; self.len];
        for (read, places) in self.reads {
            let bytes = read.wait(deadline)?;
            let mut start = 0;
            for [offset, len] in places {
                joined[offset..][..len].copy_from_slice(&bytes[start..][..len]);
                start += len;
            }
        }
        Ok(joined)
    }
}
