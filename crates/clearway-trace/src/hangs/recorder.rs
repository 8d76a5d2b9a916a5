//! The fields of a dump of PyTorch's flight recorder, in any version.

use std::collections::HashMap;
use std::sync::Arc;

use super::cursor::Cursor;
use super::entries::{Entry, Group, Kind, Name, State, interpret, settle_retired};
use super::model::{Call, Counters, Direction, Dump, Family, Peer, as_rank, own_frame, shortened};
use super::standstill::Standstill;
use crate::json::Scan;

const MAX_FRAMES: usize = 200;

/// Lists of members, of which every rank's dump repeats the same long ones.
#[derive(Default)]
pub(super) struct MemberLists(HashMap<Box<[u8]>, Arc<[u32]>>);

impl MemberLists {
    pub(super) fn share(&mut self, ranks: Vec<u32>) -> Arc<[u32]> {
        let key: Vec<_> = [0].iter().chain(&ranks).flat_map(|rank| rank.to_le_bytes()).collect();
        self.0.entry(key.into()).or_insert_with(|| ranks.into()).clone()
    }

    /// Reads a list, or a string such as `[0, 1]`.
    pub(super) fn read<'a>(&mut self, cursor: &mut impl Cursor<'a>) -> Scan<Option<Arc<[u32]>>> {
        if cursor.is_list() {
            let ranks = cursor.list(|rank| Ok(rank.number()?.and_then(as_rank)))?.unwrap_or_default();
            return Ok(Some(self.share(ranks)));
        }
        let Some(text) = cursor.raw_text()? else { return Ok(None) };
        if !self.0.contains_key(text) {
            let words = text.split(|byte| !byte.is_ascii_digit());
            let ranks = words.filter_map(|word| as_rank(str::from_utf8(word).ok()?.parse().ok()?));
            self.0.insert(text.into(), ranks.collect());
        }
        Ok(self.0.get(text).cloned())
    }
}

/// Reads one dump, which gives neither its path nor its rank.
pub(super) fn read<'a, C: Cursor<'a>>(cursor: &mut C, lists: &mut MemberLists) -> Scan<Dump> {
    let mut reader = Reader::<C> {
        groups: Vec::new(),
        group_by_name: HashMap::new(),
        names: HashMap::new(),
        calls: HashMap::new(),
        entries: Vec::new(),
        frames: Vec::new(),
    };
    let mut counters = Vec::new();
    if cursor.is_list() {
        // The first version is the entries alone.
        cursor.items(|entry| reader.entry(entry))?;
    } else {
        cursor.fields(|value, key| match key {
            b"entries" => value.items(|entry| reader.entry(entry)),
            b"pg_config" => value.fields(|config, name| reader.config(config, name, lists)),
            b"pg_status" => value.fields(|status, id| {
                let id = str::from_utf8(id).ok().and_then(|id| id.parse().ok());
                read_counters(status).map(|read| counters.extend(id.map(|id| (id, read))))
            }),
            _ => value.skip(),
        })?;
    }
    let Reader { groups, mut entries, mut frames, .. } = reader;
    settle_retired(&mut entries);
    let mut sites = HashMap::new();
    let mut site =
        |entry: usize| sites.entry(entry).or_insert_with(|| read_site(frames[entry].as_mut()?).ok()?).clone();
    Ok(Dump {
        time_ns: entries.iter().filter_map(|entry| entry.issued_ns).max().unwrap_or(0),
        standstill: Standstill::find(&groups, &entries, &counters, &mut site),
        record: interpret(&groups, &entries, counters, site),
        ..Dump::default()
    })
}

fn read_counters<'a>(status: &mut impl Cursor<'a>) -> Scan<Counters> {
    let mut counters = Counters::default();
    status.fields(|value, key| match key {
        b"last_enqueued_collective" => value.number().map(|number| counters.enqueued = number),
        b"last_completed_collective" => value.number().map(|number| counters.completed = number),
        _ => value.skip(),
    })?;
    Ok(counters)
}

fn read_site<'a>(frames: &mut impl Cursor<'a>) -> Scan<Option<String>> {
    let mut lines = Vec::new();
    frames.items(|frame| {
        let (mut file, mut line, mut function) = (None, None, None);
        frame.fields(|value, key| match key {
            b"filename" => value.text().map(|text| file = text),
            b"name" => value.text().map(|text| function = text),
            b"line" => value.number().map(|number| line = number),
            _ => value.skip(),
        })?;
        // Frames of C++ come first, if they were asked for.
        if let Some(file) = file.filter(|file| file.ends_with(".py") && lines.len() < MAX_FRAMES) {
            let function = function.unwrap_or_default();
            lines.push(format!("{}:{} in {}", shortened(&file), line.unwrap_or(0), shortened(&function)));
        }
        Ok(())
    })?;
    Ok(own_frame(lines.iter()))
}

/// A call's name, size and type, as they are written.
type CallKey<'a> = (&'a [u8], Option<u64>, Option<&'a [u8]>);

struct Reader<'a, C> {
    groups: Vec<Group>,
    group_by_name: HashMap<Result<&'a [u8], u64>, usize>,
    names: HashMap<&'a [u8], (Name, String)>,
    calls: HashMap<CallKey<'a>, Arc<Call>>,
    entries: Vec<Entry>,
    /// Each entry's stack, which is most of a dump and is read for unfinished ones only.
    frames: Vec<Option<C>>,
}

impl<'a, C: Cursor<'a>> Reader<'a, C> {
    /// Finds a group by name or, in the oldest dumps, by id.
    fn group(&mut self, key: Result<&'a [u8], u64>) -> usize {
        *self.group_by_name.entry(key).or_insert_with(|| {
            let name = key.map_or_else(|id| id.to_string().into(), |name| shortened(&C::decode(name)).into());
            self.groups.push(Group { name, description: None, members: None });
            self.groups.len() - 1
        })
    }

    fn describe(&mut self, group: usize, description: Option<&'a [u8]>) {
        if let Some(text) = description.filter(|&text| !text.is_empty() && text != b"undefined") {
            self.groups[group].description.get_or_insert_with(|| shortened(&C::decode(text)).into());
        }
    }

    fn config(&mut self, config: &mut C, name: &'a [u8], lists: &mut MemberLists) -> Scan<()> {
        let group = self.group(Ok(name));
        if config.is_list() {
            return lists.read(config).map(|members| self.groups[group].members = members);
        }
        config.fields(|value, key| match key {
            b"ranks" => lists.read(value).map(|members| self.groups[group].members = members),
            b"desc" => value.raw_text().map(|text| self.describe(group, text)),
            _ => value.skip(),
        })
    }

    fn entry(&mut self, entry: &mut C) -> Scan<()> {
        let (mut record, mut id, mut collective, mut transfer, mut operation) =
            (None, None, None, None, None);
        let (mut group, mut name, mut state, mut frames) = ([None; 2], None, None, None);
        let (mut elements, mut types) = ([None; 2], [None; 2]);
        let (mut retired, mut is_transfer) = (None, None);
        let (mut issued_ns, mut started_ns, mut completed_ns, mut timeout_ms) = (None, None, None, None);
        entry.fields(|value, key| {
            match key {
                b"record_id" => record = value.number()?,
                b"pg_id" => id = value.number()?,
                b"collective_seq_id" | b"seq_id" => collective = value.number()?,
                b"p2p_seq_id" => transfer = value.number()?,
                b"op_id" => operation = value.number()?,
                b"process_group" if value.is_list() => group = first_texts(value)?,
                b"process_group" => group[0] = value.raw_text()?,
                b"profiling_name" => name = value.raw_text()?,
                b"state" => state = value.raw_text()?,
                b"retired" => retired = value.flag()?,
                b"is_p2p" => is_transfer = value.flag()?,
                b"input_sizes" => elements[0] = total_elements(value)?,
                b"output_sizes" => elements[1] = total_elements(value)?,
                b"input_dtypes" => [types[0]] = first_texts(value)?,
                b"output_dtypes" => [types[1]] = first_texts(value)?,
                b"frames" => frames = Some(value.set_aside()?),
                b"time_created_ns" => issued_ns = time(value)?,
                b"time_discovered_started_ns" => started_ns = time(value)?,
                b"time_discovered_completed_ns" => completed_ns = time(value)?,
                b"timeout_ms" => timeout_ms = time(value)?,
                _ => value.skip()?,
            }
            Ok(())
        })?;
        let (Some(key), Some(collective)) = (group[0].map(Ok).or(id.map(Err)), collective) else {
            return Ok(());
        };
        let [_, description] = group;
        let group = self.group(key);
        self.describe(group, description);

        let written = name.unwrap_or(b"collective");
        let (name, operation_name) = self.names.entry(written).or_insert_with(|| parse(&C::decode(written)));
        // What every member must agree on is the gathered whole, and otherwise what goes in.
        let side = usize::from(name.family == Family::AllGather || elements[0].is_none());
        let size = elements[side].filter(|_| name.family != Family::AllToAll);
        let element_type = types[side];
        let call = self.calls.entry((written, size, element_type)).or_insert_with(|| {
            Arc::new(Call::new(operation_name, size, element_type.map(C::decode).as_deref()))
        });
        let state = match state {
            Some(b"completed") => State::Completed,
            Some(b"started") => State::Started,
            None if completed_ns.is_some() => State::Completed,
            _ => State::Scheduled,
        };
        self.frames.push(frames);
        self.entries.push(Entry {
            record,
            group,
            id,
            collective,
            transfer: transfer.unwrap_or(0),
            operation,
            name: *name,
            call: call.clone(),
            state,
            retired: retired == Some(true),
            is_transfer: is_transfer == Some(true) || matches!(name.kind, Kind::Transfer(..)),
            was_started: started_ns.is_some(),
            issued_ns,
            completed_ns,
            timeout_ns: timeout_ms.and_then(|timeout_ms| timeout_ms.checked_mul(1_000_000)),
        });
        Ok(())
    }
}

/// Dumps in JSON write 0 for a time that is not known.
fn time<'a>(value: &mut impl Cursor<'a>) -> Scan<Option<u64>> {
    Ok(value.number()?.filter(|&time| time > 0))
}

fn first_texts<'a, const N: usize>(list: &mut impl Cursor<'a>) -> Scan<[Option<&'a [u8]>; N]> {
    let mut texts = [None; N];
    let mut slots = texts.iter_mut();
    list.items(|item| match slots.next() {
        Some(slot) => item.raw_text().map(|text| *slot = text),
        None => item.skip(),
    })?;
    Ok(texts)
}

/// The elements of a list of shapes, or `None` if it is empty.
fn total_elements<'a>(shapes: &mut impl Cursor<'a>) -> Scan<Option<u64>> {
    let mut total = None;
    shapes.items(|shape| {
        let mut elements = 1_u64;
        shape.items(|length| {
            length.number().map(|length| elements = elements.saturating_mul(length.unwrap_or(1)))
        })?;
        total = Some(elements.saturating_add(total.unwrap_or(0)));
        Ok(())
    })?;
    Ok(total)
}

/// Takes apart a name such as `nccl:all_reduce` or `nccl:recv 0<-3`.
fn parse(written: &str) -> (Name, String) {
    let (library, rest) = written.rsplit_once(':').unwrap_or(("nccl", written));
    let (operation, ends) = rest.split_once(' ').unwrap_or((rest, ""));
    let peer = |arrow| {
        let (own, peer) = ends.split_once(arrow)?;
        Some(Peer::RankPosition { own: own.trim().parse().ok()?, peer: peer.trim().parse().ok()? })
    };
    let family = Family::of(operation);
    let is_upper = |head: &str| !head.contains(char::is_lowercase);
    let kind = match family {
        Family::Transfer if operation.contains("send") => {
            Kind::Transfer(Direction::Send, peer("->").unwrap_or(Peer::Any))
        }
        Family::Transfer => Kind::Transfer(Direction::Receive, peer("<-").unwrap_or(Peer::Any)),
        _ if operation.strip_suffix("coalesced").is_some_and(is_upper) => Kind::EndOfBatch,
        _ => Kind::Collective,
    };
    (
        Name { kind, family, on_host: !library.contains("ccl"), is_nccl: library == "nccl" },
        shortened(operation).into(),
    )
}
