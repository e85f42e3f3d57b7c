//! Tries ways to run a model from the fastest to the slowest, and takes the first that fits.

use std::cmp::Reverse;

use strata_core::{DType, Graph, Home, Layer, Placement};
use strata_models::{Checkpoint, Split};

use super::count::{Need, count};
use super::fit::{Fit, Member};
use super::machine::{Card, Machine};
use super::refusal::refusal;
use crate::calibrate::Calibration;
use crate::executor::{fitting_chunk, usual_chunk};
use crate::{Config, Error, Layout, Result};

/// Smaller chunks save little more, and slow prefill much.
const LEAST_CHUNK: usize = 256;
/// A server cannot plan again for a long prompt, so it starts with this much where there is room.
const SERVING_CONTEXT: usize = 32_768;
/// What a device needs to compute experts for another.
const ANNEX_SCRATCH: u64 = 64 << 20;

pub(super) struct Search<'a> {
    pub model: &'a Checkpoint,
    pub machine: &'a Machine,
    /// What the user asked for.
    pub wish: &'a Config,
    pub calibration: &'a Calibration,
}

/// What may leave the devices.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Offload {
    Nothing,
    Experts,
    /// Experts too, if there are any.
    Layers,
}

impl<'a> Search<'a> {
    pub fn run(&self) -> Result<Fit<'a>> {
        let (wish, mut cards) = (self.wish, self.machine.named.clone());
        let is_cached = wish.expert_cache.is_some() || wish.split == Some(Split::Experts);
        if wish.split.is_some() || wish.layers.as_ref().is_some_and(|layers| layers.len() > 1) {
            cards.extend_from_slice(self.machine.more());
        }
        let least = if is_cached { Offload::Experts } else { Offload::Nothing };
        let first = self.attempt(wish.clone(), &cards, least)?;
        let mut best = self.economize(first.clone(), &cards, least)?;

        let is_placed = wish.layers.is_some() || wish.shares.is_some();
        if best.excess() > 0
            && !is_placed
            && wish.split.is_none()
            && !self.machine.more().is_empty()
        {
            cards.extend_from_slice(self.machine.more());
            best = self.thrifty(wish.clone(), &cards, least)?;
        }
        let rounded = Config { kv: DType::Int8, ..wish.clone() };
        // Heads of some lengths have no 8-bit form.
        let can_round = || wish.may_round_kv && Layout::new(self.model, &rounded, 1).is_ok();
        let may_round =
            |fit: &Fit| (1..=fit.sum(|x| x.need.kv) / 2).contains(&fit.excess()) && can_round();
        if may_round(&best) {
            best = self.thrifty(rounded.clone(), &cards, least)?;
        }
        if best.excess() > 0 && !is_cached && best.sum(|member| member.need.experts) > 0 {
            best = self.thrifty(wish.clone(), &cards, Offload::Experts)?;
            if may_round(&best) {
                best = self.thrifty(rounded.clone(), &cards, Offload::Experts)?;
            }
        }
        // Nothing goes to the CPU to make room for a cache whose size was set.
        let has_set_cache = wish.expert_cache.is_some() && best.sum(|x| x.need.experts) > 0;
        let may_use_cpu = wish.split != Some(Split::Tensor) && !has_set_cache;
        let is_short = |fit: &Fit| may_use_cpu && fit.sum(Member::excess) > 0;
        let may_move_kv = wish.kv_in_ram.is_none() && wish.shares.is_none();
        if is_short(&best) && may_move_kv && best.sum(Member::excess) <= best.kv() {
            let kv = if can_round() { rounded.kv } else { wish.kv };
            best = self.move_kv(Config { kv, ..best.config }, &cards)?;
        }
        if is_short(&best) && !is_placed {
            best = self.spill(wish.clone(), &cards)?;
            if may_round(&best) {
                best = self.spill(rounded.clone(), &cards)?;
            }
        }
        if best.excess() > 0 {
            return Err(refusal(&first, &best, wish));
        }
        let mut best = self.lengthened(&best, &cards)?.unwrap_or(best);
        best.fill();
        Ok(best)
    }

    /// A longer context for several sequences, if that takes nothing else off the devices.
    fn lengthened(&self, fit: &Fit, cards: &[Card]) -> Result<Option<Fit<'a>>> {
        let (wish, trained) = (self.wish, self.model.hyperparameters().trained_context);
        let context =
            Some(trained.min(SERVING_CONTEXT).min(wish.cache_tokens.unwrap_or(usize::MAX)));
        let is_free = wish.sequences > 1 && wish.context.is_none() && context > fit.config.context;
        if !is_free || fit.config.kv != wish.kv || fit.members.iter().any(|x| x.card.is_spare) {
            return Ok(None);
        }
        let offload = if fit.is_caching() { Offload::Experts } else { Offload::Nothing };
        let longer = self.thrifty(Config { context, ..wish.clone() }, cards, offload)?;
        let is_roomy = longer.excess() == 0 && self.pool_cut(&longer) == 0;
        Ok((is_roomy && longer.config.prefill_chunk >= fit.config.prefill_chunk).then_some(longer))
    }

    fn thrifty(&self, config: Config, cards: &[Card], offload: Offload) -> Result<Fit<'a>> {
        self.economize(self.attempt(config, cards, offload)?, cards, offload)
    }

    /// Shrinks the pool of KV pages and the chunk, as far as they are the planner's to choose.
    fn economize(&self, mut fit: Fit<'a>, cards: &[Card], offload: Offload) -> Result<Fit<'a>> {
        while let Some(cheaper) = self.smaller_pool(&fit).or_else(|| self.smaller_chunk(&fit)) {
            fit = self.attempt(cheaper, cards, offload)?;
        }
        Ok(fit)
    }

    /// The bytes that the pool of pages should lose. Beside a cache it gets at most a quarter of the
    /// room, and each layer's part has to be one buffer.
    fn pool_cut(&self, fit: &Fit) -> u64 {
        let past_buffer = fit.sum(|Member { card, need, .. }| {
            let past = need.largest_state.saturating_sub(card.info().max_buffer);
            (need.kv as f64 * past as f64 / need.largest_state.max(1) as f64).ceil() as u64
        });
        fit.excess().max(fit.crowding(|need| need.kv, 4)).max(past_buffer).min(fit.kv())
    }

    fn smaller_pool(&self, fit: &Fit) -> Option<Config> {
        let (config, kv, cut) = (&fit.config, fit.kv(), self.pool_cut(fit));
        let context = config.context?;
        let tokens = config.cache_tokens.unwrap_or(context * config.sequences);
        let kept = (tokens as f64 * (1.0 - cut as f64 / kv as f64).min(0.95)) as usize;
        (cut > 0 && self.wish.cache_tokens.is_none() && tokens > context)
            .then(|| Config { cache_tokens: Some(kept.max(context)), ..config.clone() })
    }

    /// Beside a cache, scratch gets at most an eighth of the room.
    fn smaller_chunk(&self, fit: &Fit) -> Option<Config> {
        let (chunk, scratch) = (fit.config.prefill_chunk?, fit.sum(|member| member.need.scratch));
        let cut = fit.excess().max(fit.crowding(|need| need.scratch, 8));
        let smaller = if cut > scratch { 0 } else { chunk.next_power_of_two() / 2 };
        (cut > 0 && self.wish.prefill_chunk.is_none() && chunk > LEAST_CHUNK)
            .then(|| Config { prefill_chunk: Some(smaller.max(LEAST_CHUNK)), ..fit.config.clone() })
    }

    /// Moves the KV of as few layers as will do.
    fn move_kv(&self, mut config: Config, cards: &[Card]) -> Result<Fit<'a>> {
        // With the first, the embedding goes too.
        let mut moved = 1;
        loop {
            config.kv_in_ram = Some(moved);
            let fit = self.attempt(config.clone(), cards, Offload::Experts)?;
            let (mut excess, order) = (fit.sum(Member::excess), by_state(&fit.layers));
            if excess == 0 || moved == order.len() {
                return Ok(fit);
            }
            while excess > 0 && moved < order.len() {
                excess = excess.saturating_sub(fit.layers[order[moved]].state as u64);
                moved += 1;
            }
        }
    }

    /// The CPU's layers set the pace of prefill, so a larger chunk would only push more there.
    fn spill(&self, mut config: Config, cards: &[Card]) -> Result<Fit<'a>> {
        let chunk = self.first_chunk(&config, cards, Offload::Nothing)?.min(2 * LEAST_CHUNK);
        config.prefill_chunk.get_or_insert(chunk);
        if config.sequences > 1 && config.cache_tokens.is_none() {
            config.cache_tokens = Some(Layout::new(self.model, &config, chunk)?.context);
        }
        self.attempt(config, cards, Offload::Layers)
    }

    fn first_chunk(&self, config: &Config, cards: &[Card], offload: Offload) -> Result<usize> {
        let is_streamed = offload == Offload::Experts && !cards[0].is_cpu();
        let usual = self.calibration.usual_chunk(cards[0].info(), config, is_streamed)?;
        let usual = usual << config.chunk_doublings;
        let layout = Layout::new(self.model, config, usual)?;
        let largest = cards.iter().map(|card| card.info().max_buffer).min().unwrap_or(usize::MAX);
        Ok(fitting_chunk(&layout.graph(self.model)?, largest, config, usual))
    }

    /// `config` on `cards`, with the layers or the shares dealt out among them.
    fn attempt(&self, mut config: Config, cards: &[Card], offload: Offload) -> Result<Fit<'a>> {
        let chunk = match config.prefill_chunk {
            Some(_) => usual_chunk(cards[0].info(), &config)?,
            None => self.first_chunk(&config, cards, offload)?,
        };
        let layout = Layout::new(self.model, &config, chunk)?;
        config.context = Some(layout.context);
        config.prefill_chunk = Some(chunk.min(layout.context * layout.sequences));
        (config.layers, config.homes) = (self.wish.layers.clone(), self.wish.homes.clone());

        let graph = layout.graph(self.model)?;
        let usable = |card: &Card| self.machine.limit(card, cards, &config).usable();
        let group = &cards[..group_len(&config, cards)];
        let rooms = Vec::from_iter(group.iter().map(|x| usable(x).saturating_sub(x.overhead())));
        let is_dealt = config.layers.is_some() || config.shares.is_some() || config.homes.is_some();
        let measure = |config| self.measure(config, &layout, &graph, cards, offload);
        if is_dealt || (group.len() == 1 && offload != Offload::Layers) {
            measure(config)
        } else if config.split == Some(Split::Tensor) {
            measure(Config { shares: Some(tensor_shares(&rooms)), ..config })
        } else {
            deal_layers(config, &graph.layers(), rooms, offload, measure)
        }
    }

    fn measure(
        &self,
        mut config: Config,
        layout: &Layout,
        graph: &Graph,
        cards: &[Card],
        offload: Offload,
    ) -> Result<Fit<'a>> {
        let (group, annexes) = cards.split_at(group_len(&config, cards));
        let (layers, mut cards) = (graph.layers(), group.to_vec());
        let blocks = layers.iter().filter(|layer| layer.is_block()).count();
        let dealt = config.layers.as_ref().map_or(blocks, |counts| counts.iter().sum());
        let lacks_a_home = config.layers.as_ref().is_some_and(|counts| counts.len() == cards.len());
        let is_spilled = offload == Offload::Layers || (dealt < blocks && lacks_a_home);
        if is_spilled || config.kv_in_ram.unwrap_or(0) > 0 {
            config.layers = config.layers.or((cards.len() == 1).then(|| vec![blocks]));
            let is_caching = offload != Offload::Nothing && has_experts(&layers);
            let feeders =
                if is_caching { feeders(&config, group.len() + annexes.len()) } else { 0 };
            cards.push(self.machine.cpu(self.threads(feeders))?);
            config.homes = Some(homes_with_cpu(&config, graph, cards.len() - 1)?);
        }
        let mut needs = count(graph.clone(), layout, &config, &cards)?;
        let (experts, stacks) = (needs[0].experts, needs[0].stacks.clone());
        let annex =
            Need { experts, stacks, scratch: ANNEX_SCRATCH.min(experts), ..Need::default() };
        let first_annex = cards.len();
        needs.extend(annexes.iter().map(|_| annex.clone()));
        cards.extend_from_slice(annexes);

        let members = cards.iter().zip(needs).enumerate().map(|(at, (card, need))| {
            let mut limit = self.machine.limit(card, &cards, &config);
            if config.reserve.is_none() && limit.bytes.is_some() {
                limit.reserve = limit.reserve.max(need.growth);
            }
            let is_annex = at >= first_annex;
            let is_bound = limit.bytes.is_some() || config.expert_cache.is_some() || is_annex;
            let may_cache = is_bound && !card.is_spare && card.device.bus().is_some();
            let mut member = Member { card: card.clone(), limit, need, cache: None, is_annex };
            if may_cache && offload != Offload::Nothing {
                member.start_cache(config.expert_cache);
            }
            member
        });
        let members = members.collect();
        let table = self.model.host_input().map_or(0, |table| table.bytes() as u64);
        Ok(Fit { machine: self.machine, config, layers, members, table })
    }

    /// Each GPU that works on experts at the same time as the CPU keeps a core busy with feeding it.
    pub fn threads(&self, feeders: usize) -> Option<usize> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let calibrated = self.calibration.threads().map(|threads| threads.clamp(1, cores));
        self.wish
            .threads
            .or(calibrated)
            .or((feeders > 0).then(|| cores.saturating_sub(feeders).max(1)))
    }
}

/// How many of the cards work on a layer's experts at once.
pub(super) fn feeders(config: &Config, cards: usize) -> usize {
    if matches!(config.split, Some(Split::Experts | Split::Tensor)) { cards } else { 1 }
}

/// How many of the cards run layers.
fn group_len(config: &Config, cards: &[Card]) -> usize {
    if config.split == Some(Split::Experts) { 1 } else { cards.len() }
}

fn has_experts(layers: &[Layer]) -> bool {
    layers.iter().any(|layer| layer.experts > 0)
}

/// The layers with state, the largest first, and of equal ones the last.
fn by_state(layers: &[Layer]) -> Vec<usize> {
    let mut order = Vec::from_iter((0..layers.len()).rev().filter(|&at| layers[at].state > 0));
    order.sort_by_key(|&at| Reverse(layers[at].state));
    order
}

/// As `layers` has them, but for what the CPU can take at little cost once it has a part: the
/// embedding, of which a token reads one row, and the attention that `kv_in_ram` asks for.
fn homes_with_cpu(config: &Config, graph: &Graph, cpu: usize) -> Result<Vec<Home>> {
    let (layers, moved) = (graph.layers(), config.kv_in_ram.unwrap_or(0));
    let Placement::Homes(mut homes) = config.placement(graph, cpu + 1)? else {
        let advice =
            "kv_in_ram goes with a split by `layers`, and not with `shares` or a tensor split";
        return Err(Error::Input(advice.into()));
    };
    let order = by_state(&layers);
    let too_many =
        || Error::Input(format!("kv_in_ram is {moved}, but {} layers have KV", order.len()));
    order.get(..moved).ok_or_else(too_many)?.iter().for_each(|&at| homes[at].attention = cpu);
    if !layers[0].is_block() {
        homes[0] = Home::on(cpu);
    }
    Ok(homes)
}

/// Deals by the layers' own sizes, then takes from each device what the exact count finds too much.
fn deal_layers<'a>(
    config: Config,
    layers: &[Layer],
    mut rooms: Vec<u64>,
    offload: Offload,
    measure: impl Fn(Config) -> Result<Fit<'a>>,
) -> Result<Fit<'a>> {
    let moved = Vec::from_iter(by_state(layers).into_iter().take(config.kv_in_ram.unwrap_or(0)));
    let blocks = layers.iter().enumerate().filter(|(_, layer)| layer.is_block());
    let sizes = Vec::from_iter(blocks.map(|(at, layer)| {
        let state = if moved.contains(&at) { 0 } else { layer.state };
        let cached = if offload == Offload::Nothing { 0 } else { layer.experts };
        (layer.weights - cached + state) as u64
    }));
    loop {
        let mut counts = deal(&sizes, &rooms);
        let rest = sizes.len() - counts.iter().sum::<usize>();
        let is_hopeless = rest > 0 && offload != Offload::Layers;
        if let Some(last) = counts.last_mut().filter(|_| is_hopeless) {
            *last += rest;
        }
        let fit = measure(Config { layers: Some(counts.clone()), ..config.clone() })?;
        let (mut sizes, mut is_settled) = (sizes.iter(), true);
        for ((room, member), count) in rooms.iter_mut().zip(&fit.members).zip(counts) {
            let dealt: u64 = sizes.by_ref().take(count).sum();
            if member.excess() > 0 && dealt > 0 {
                (*room, is_settled) = (dealt.saturating_sub(member.excess()), false);
            }
        }
        if is_settled || is_hopeless {
            return Ok(fit);
        }
    }
}

/// How many of `sizes` each room takes in turn: its part of what is left, if that fits. Beside a
/// room with no limit, all parts are equal.
fn deal(mut sizes: &[u64], rooms: &[u64]) -> Vec<usize> {
    let has_limits = rooms.iter().all(|&room| room < u64::MAX / 2);
    let weight = |room: u64| if has_limits { room as f64 } else { 1.0 };
    let counts = rooms.iter().enumerate().map(|(at, &room)| {
        let all: f64 = rooms[at..].iter().map(|&room| weight(room)).sum();
        let part = sizes.iter().sum::<u64>() as f64 * weight(room) / all.max(1.0);
        let mut taken = 0;
        let fitting = sizes.iter().take_while(|&&size| {
            taken += size;
            taken <= room && (taken - size / 2) as f64 <= part
        });
        let count = fitting.count();
        sizes = &sizes[count..];
        count
    });
    counts.collect()
}

/// In quarters of the largest, so that like cards get equal shares whatever a desktop holds.
fn tensor_shares(rooms: &[u64]) -> Vec<usize> {
    let most = rooms.iter().copied().filter(|&room| room < u64::MAX / 2).max().unwrap_or(1);
    let quarters = |&room: &u64| (4.0 * room.min(most) as f64 / most.max(1) as f64).round();
    rooms.iter().map(|room| (quarters(room) as usize).max(1)).collect()
}
