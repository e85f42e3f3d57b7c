//! Tries ways to run a model from the fastest to the slowest, and takes the first that fits.

use strata_core::{DType, Graph};
use strata_models::{Checkpoint, Split};

use super::assignment::Assignment;
use super::calibration::Calibration;
use super::candidate::CandidatePlan;
use super::distribute::{
    Offload, distribute_layers, homes_with_cpu, layers_by_state, tensor_shares,
};
use super::kv_sizes::rising_sizes;
use super::machine::{Machine, TargetDevice};
use super::needs::{MemoryNeeds, count_needs};
use super::refusal::refusal;
use super::vision::VisionBytes;
use crate::executor::{MAX_CACHED_TOKENS, fitting_chunk, usual_chunk};
use crate::images::least_chunk;
use crate::kv_cache::{PAGE_SIZE, paged_states};
use crate::{Config, DEFAULT_CONTEXT, Error, ModelLayout, Result};

/// The smallest prefill chunk that the planner picks. Less saves little, and slows prefill much.
const MIN_CHUNK: usize = 256;
/// The longest step that an expert cache does not lend memory to. Up to about here, the bus or the
/// CPU sets the pace, so that the experts are worth more than a longer chunk would be.
const RESERVED_CHUNK: usize = 1024;
/// The context that a server starts with where there is room, since it cannot plan again later.
pub(super) const SERVING_CONTEXT: usize = 32_768;
/// The scratch that a device needs to compute experts for another.
const EXPERT_ONLY_SCRATCH: u64 = 64 << 20;

/// The search for the fastest plan of one model that fits one machine.
pub(super) struct PlanSearch<'a> {
    pub model: &'a Checkpoint,
    pub machine: &'a Machine,
    /// The settings as the user gave them.
    pub requested: &'a Config,
    pub calibration: &'a Calibration,
    pub vision: VisionBytes,
}

impl<'a> PlanSearch<'a> {
    /// Returns the first plan that fits. While none does, it adds GPUs, quantizes the KV cache,
    /// offloads experts, moves KV to RAM and offloads layers, as far as the settings allow.
    pub fn run(&self) -> Result<CandidatePlan<'a>> {
        let requested = self.requested;
        let mut targets = self.machine.named.clone();
        let wants_expert_cache =
            requested.expert_cache.is_some() || requested.split == Some(Split::Experts);
        if requested.split.is_some()
            || requested.layers.as_ref().is_some_and(|layers| layers.len() > 1)
        {
            targets.extend_from_slice(self.machine.extra_gpus());
        }
        let least = if wants_expert_cache { Offload::Experts } else { Offload::Nothing };
        let first = self.attempt(requested.clone(), &targets, least)?;
        let mut best = self.shrink(first.clone(), &targets, least)?;

        let is_placed = requested.layers.is_some() || requested.shares.is_some();
        if best.excess() > 0
            && !is_placed
            && requested.split.is_none()
            && !self.machine.extra_gpus().is_empty()
        {
            targets.extend_from_slice(self.machine.extra_gpus());
            best = self.shrink_to_fit(requested.clone(), &targets, least)?;
        }
        let quantized = Config { kv: DType::Int8, ..requested.clone() };
        // Some values of head_dim have no 8-bit form.
        let can_quantize =
            || requested.may_round_kv && ModelLayout::new(self.model, &quantized, 1).is_ok();
        let should_quantize = |plan: &CandidatePlan| {
            (1..=plan.sum(|x| x.needs.kv) / 2).contains(&plan.excess()) && can_quantize()
        };
        if should_quantize(&best) {
            best = self.shrink_to_fit(quantized.clone(), &targets, least)?;
        }
        if best.excess() > 0 && !wants_expert_cache && best.has_experts() {
            best = self.shrink_to_fit(requested.clone(), &targets, Offload::Experts)?;
            if should_quantize(&best) {
                best = self.shrink_to_fit(quantized.clone(), &targets, Offload::Experts)?;
            }
        }
        // Nothing goes to the CPU to make room for an expert cache whose size was set.
        let has_set_expert_cache = requested.expert_cache.is_some() && best.has_experts();
        let may_use_cpu = requested.split != Some(Split::Tensor) && !has_set_expert_cache;
        let is_short = |plan: &CandidatePlan| may_use_cpu && plan.sum(Assignment::excess) > 0;
        let may_move_kv = requested.kv_in_ram.is_none() && requested.shares.is_none();
        if is_short(&best) && may_move_kv && best.sum(Assignment::excess) <= best.device_kv() {
            let kv = if can_quantize() { quantized.kv } else { requested.kv };
            best = self.offload_kv(Config { kv, ..best.config }, &targets)?;
            // That also frees the embedding, any recurrent state and the room to copy a layer.
            if is_short(&best) && best.layers_in_ram > 0 {
                let config = Config { attends_on_cpu: true, kv_in_ram: None, ..best.config };
                best = self.offload_kv(config, &targets)?;
            }
        }
        if is_short(&best) && !is_placed {
            best = self.offload_layers(requested.clone(), &targets)?;
            if should_quantize(&best) {
                best = self.offload_layers(quantized.clone(), &targets)?;
            }
        }
        if best.excess() > 0 {
            return Err(refusal(&first, &best, requested));
        }
        let mut best = self.with_longer_context(&best, &targets)?.unwrap_or(best);
        best.fill_expert_caches();
        let mut best = self.with_borrowed_context(&best, &targets)?.unwrap_or(best);
        best.plan_kv_sizes(requested);
        best.size_prompt_cache();
        Ok(best)
    }

    /// Returns a plan with the longest context whose KV cache the expert caches can lend, without
    /// giving up anything else.
    fn with_borrowed_context(
        &self,
        plan: &CandidatePlan,
        targets: &[TargetDevice],
    ) -> Result<Option<CandidatePlan<'a>>> {
        let requested = self.requested;
        let Config { context: usual, kv, prefill_chunk, reserved_chunk, .. } = plan.config;
        let is_free = requested.context.is_none() && requested.expert_cache.is_none();
        let uses_ram = plan.has_added_cpu() || plan.layers_in_ram > 0;
        if !is_free || requested.scores || !plan.has_expert_cache() || uses_ram {
            return Ok(None);
        }
        let most = (self.model.hyperparameters().trained_context)
            .min(requested.cache_tokens.unwrap_or(usize::MAX))
            .min(MAX_CACHED_TOKENS / requested.sequences);
        let sizes = rising_sizes(DEFAULT_CONTEXT / PAGE_SIZE, most.div_ceil(PAGE_SIZE));
        let contexts = sizes.into_iter().rev().map(|pages| most.min(pages * PAGE_SIZE));
        for context in contexts.take_while(|&context| Some(context) > usual) {
            let tokens = context.max(plan.cache_tokens());
            if !plan.could_lend(tokens.div_ceil(PAGE_SIZE)) {
                continue;
            }
            let config = Config {
                context: Some(context),
                cache_tokens: Some(tokens),
                kv,
                prefill_chunk,
                reserved_chunk,
                ..requested.clone()
            };
            let mut longer = self.attempt(config, targets, Offload::Experts)?;
            let binds = |x: &Assignment| x.needs.largest_state <= x.target.info().max_buffer;
            if longer.excess() == 0 && longer.kv_grows() && longer.assignments.iter().all(binds) {
                longer.has_borrowed_context = true;
                longer.fill_expert_caches();
                if longer.config.experts == plan.config.experts {
                    return Ok(Some(longer));
                }
            }
        }
        Ok(None)
    }

    /// Returns a plan with a longer context for several sequences, if that takes nothing else off
    /// the devices.
    fn with_longer_context(
        &self,
        plan: &CandidatePlan,
        targets: &[TargetDevice],
    ) -> Result<Option<CandidatePlan<'a>>> {
        let requested = self.requested;
        let trained = self.model.hyperparameters().trained_context;
        let context =
            Some(trained.min(SERVING_CONTEXT).min(requested.cache_tokens.unwrap_or(usize::MAX)));
        let may_lengthen =
            requested.sequences > 1 && requested.context.is_none() && context > plan.config.context;
        if !may_lengthen
            || plan.config.kv != requested.kv
            || plan.has_added_cpu()
            || plan.layers_in_ram > 0
        {
            return Ok(None);
        }
        let offload = if plan.has_expert_cache() { Offload::Experts } else { Offload::Nothing };
        let longer =
            self.shrink_to_fit(Config { context, ..requested.clone() }, targets, offload)?;
        let has_room =
            longer.excess() == 0 && self.kv_excess(&longer) == 0 && longer.layers_in_ram == 0;
        // A longer context is worth more than the longest of the chunks that borrow memory.
        let chunk = |x: &CandidatePlan| {
            x.config.prefill_chunk.min(x.config.reserved_chunk.or(x.config.prefill_chunk))
        };
        Ok((has_room && chunk(&longer) >= chunk(plan)).then_some(longer))
    }

    /// Plans `config`, and then shrinks the plan as [`Self::shrink`] does.
    fn shrink_to_fit(
        &self,
        config: Config,
        targets: &[TargetDevice],
        offload: Offload,
    ) -> Result<CandidatePlan<'a>> {
        self.shrink(self.attempt(config, targets, offload)?, targets, offload)
    }

    /// Shrinks the KV cache and the prefill chunk until the plan fits, as far as they are the
    /// planner's to choose.
    fn shrink(
        &self,
        mut plan: CandidatePlan<'a>,
        targets: &[TargetDevice],
        offload: Offload,
    ) -> Result<CandidatePlan<'a>> {
        let is_kv_large = |plan: &CandidatePlan| plan.excess_over_fraction(|x| x.kv, 4) > 0;
        while let Some(cheaper) = (self.smaller_kv_cache(&plan).filter(|_| is_kv_large(&plan)))
            .or_else(|| self.more_sparse_kv_in_ram(&plan))
            .or_else(|| self.smaller_loan(&plan))
            .or_else(|| self.smaller_kv_cache(&plan))
            .or_else(|| self.smaller_reserved_chunk(&plan))
            .or_else(|| self.without_loan(&plan))
            .or_else(|| self.smaller_chunk(&plan))
        {
            plan = self.attempt(cheaper, targets, offload)?;
        }
        Ok(plan)
    }

    /// Returns the bytes that the KV cache should lose. Beside an expert cache or the page cache it
    /// gets at most a quarter of the memory, and each layer's part has to fit in one buffer.
    fn kv_excess(&self, plan: &CandidatePlan) -> u64 {
        let past_buffer = plan.sum(|Assignment { target, needs, .. }| {
            let past = needs.largest_state.saturating_sub(target.info().max_buffer);
            (needs.kv as f64 * past as f64 / needs.largest_state.max(1) as f64).ceil() as u64
        });
        plan.excess()
            .max(plan.excess_over_fraction(|needs| needs.kv, 4))
            .max(past_buffer)
            .min(plan.device_kv())
    }

    /// Returns the settings with a smaller KV cache, if one is needed and allowed.
    fn smaller_kv_cache(&self, plan: &CandidatePlan) -> Option<Config> {
        let config = &plan.config;
        let kv = plan.device_kv();
        let cut = self.kv_excess(plan);
        let context = config.context?;
        let tokens = plan.cache_tokens();
        let kept = (tokens as f64 * (1.0 - cut as f64 / kv as f64).min(0.95)) as usize;
        (cut > 0 && self.requested.cache_tokens.is_none() && tokens > context)
            .then(|| Config { cache_tokens: Some(kept.max(context)), ..config.clone() })
    }

    /// Returns the settings with more layers of KV in RAM, if attention is sparse and that makes
    /// the plan fit. A token reads only a few blocks of such a layer, which costs less than a
    /// shorter chunk would.
    fn more_sparse_kv_in_ram(&self, plan: &CandidatePlan) -> Option<Config> {
        let reaches_ram =
            |x: &Assignment| x.target.memory.can_bind_ram && !self.machine.takes_ram(&x.target);
        let is_allowed = self.requested.kv_in_ram.is_none()
            && plan.kv_grows()
            && plan.has_sparse_kv()
            && !plan.has_added_cpu()
            && plan.assignments.iter().all(reaches_ram)
            && plan.ram().left() >= plan.sum(Assignment::experts_on_host) + plan.device_kv();
        let on_device = |layers| plan.sum(|x| x.paged_bytes(plan.pages(), layers, true));
        let states = plan.assignments.iter().flat_map(|x| &x.needs.paged);
        let all = states.filter_map(|paged| paged.ram_order).max().filter(|_| is_allowed)? + 1;
        let freed = |layers| on_device(plan.layers_in_ram).saturating_sub(on_device(layers));
        let excess = Some(plan.excess()).filter(|&excess| excess > 0)?;
        let layers = (plan.layers_in_ram + 1..=all).find(|&layers| freed(layers) >= excess)?;
        Some(Config { kv_in_ram: Some(layers), ..plan.config.clone() })
    }

    /// Returns the settings with half the prefill chunk, if it needs more than there is to borrow.
    fn smaller_loan(&self, plan: &CandidatePlan) -> Option<Config> {
        let half = plan.config.prefill_chunk?.next_power_of_two() / 2;
        (plan.has_too_large_loan()
            && self.requested.prefill_chunk.is_none()
            && half >= least_chunk(self.model))
        .then(|| Config { prefill_chunk: Some(half), ..plan.config.clone() })
    }

    /// Returns the settings with half the reserved chunk, if its scratch takes more than an eighth
    /// of a memory.
    fn smaller_reserved_chunk(&self, plan: &CandidatePlan) -> Option<Config> {
        let rows = plan.config.reserved_chunk.filter(|&rows| rows > MIN_CHUNK)?;
        let is_too_large = plan.excess_over_fraction(|needs| needs.scratch, 8) > 0;
        let has_loan = plan.sum(Assignment::loan) > 0;
        (is_too_large && has_loan && self.requested.reserved_chunk.is_none())
            .then(|| Config { reserved_chunk: Some(rows / 2), ..plan.config.clone() })
    }

    /// Returns the settings under which a prefill chunk that the user set borrows nothing, if there
    /// is too little to borrow. Its scratch alone is less than a loan, which adds staging buffers.
    fn without_loan(&self, plan: &CandidatePlan) -> Option<Config> {
        let rows = self.requested.prefill_chunk?.checked_next_power_of_two()?;
        let is_free =
            self.requested.reserved_chunk.is_none() && plan.config.reserved_chunk < Some(rows);
        (plan.has_too_large_loan() && is_free)
            .then(|| Config { reserved_chunk: Some(rows), ..plan.config.clone() })
    }

    /// Returns the settings with a smaller prefill chunk, if one is needed and allowed. Beside an
    /// expert cache or the page cache, scratch gets at most an eighth of the memory.
    fn smaller_chunk(&self, plan: &CandidatePlan) -> Option<Config> {
        let chunk = plan.config.prefill_chunk?;
        let scratch = plan.sum(|x| x.needs.scratch);
        let cut = plan.excess().max(plan.excess_over_fraction(|needs| needs.scratch, 8));
        let smaller = if cut > scratch { 0 } else { chunk.next_power_of_two() / 2 };
        let least = least_chunk(self.model).max(MIN_CHUNK);
        (cut > 0 && self.requested.prefill_chunk.is_none() && chunk > least)
            .then(|| Config { prefill_chunk: Some(smaller.max(least)), ..plan.config.clone() })
    }

    /// Returns a plan that keeps the KV of as few layers in RAM as will do.
    fn offload_kv(
        &self,
        mut config: Config,
        targets: &[TargetDevice],
    ) -> Result<CandidatePlan<'a>> {
        // If the CPU attends, the embedding moves with the first layer, which may free enough.
        let mut moved = config.kv_in_ram.unwrap_or(1);
        loop {
            config.kv_in_ram = Some(moved);
            let plan = self.attempt(config.clone(), targets, Offload::Experts)?;
            let mut excess = plan.sum(Assignment::excess);
            let order = layers_by_state(&plan.layers);
            if excess == 0 || moved == order.len() {
                return Ok(plan);
            }
            while excess > 0 && moved < order.len() {
                excess = excess.saturating_sub(plan.layers[order[moved]].state as u64);
                moved += 1;
            }
        }
    }

    /// Returns a plan that runs on the CPU the layers that do not fit. Those set the pace of
    /// prefill, so the chunk stays small: a larger one would only push more layers there.
    fn offload_layers(
        &self,
        mut config: Config,
        targets: &[TargetDevice],
    ) -> Result<CandidatePlan<'a>> {
        let chunk = self.first_chunk(&config, targets, Offload::Nothing)?.min(2 * MIN_CHUNK);
        let chunk = chunk.max(least_chunk(self.model));
        config.prefill_chunk.get_or_insert(chunk);
        if config.sequences > 1 && config.cache_tokens.is_none() {
            config.cache_tokens = Some(ModelLayout::new(self.model, &config, chunk)?.context);
        }
        self.attempt(config, targets, Offload::Layers)
    }

    /// Returns the prefill chunk to start from, which only the largest buffer limits.
    fn first_chunk(
        &self,
        config: &Config,
        targets: &[TargetDevice],
        offload: Offload,
    ) -> Result<usize> {
        let is_streamed = offload == Offload::Experts && !targets[0].is_cpu();
        let usual = self.calibration.usual_chunk(targets[0].info(), config, is_streamed)?;
        let usual = (usual << config.chunk_doublings).max(least_chunk(self.model));
        let layout = ModelLayout::new(self.model, config, usual)?;
        let largest =
            targets.iter().map(|target| target.info().max_buffer).min().unwrap_or(usize::MAX);
        Ok(fitting_chunk(&layout.graph(self.model)?, largest, config, usual))
    }

    /// Plans `config` on `targets`, and divides the layers or the tensor shares among them.
    fn attempt(
        &self,
        mut config: Config,
        targets: &[TargetDevice],
        offload: Offload,
    ) -> Result<CandidatePlan<'a>> {
        let chunk = match config.prefill_chunk {
            Some(_) => usual_chunk(targets[0].info(), &config)?,
            None => self.first_chunk(&config, targets, offload)?,
        };
        let layout = ModelLayout::new(self.model, &config, chunk)?;
        config.context = Some(layout.context);
        config.prefill_chunk = Some(chunk.min(layout.context * layout.sequences));
        config.reserved_chunk =
            (offload != Offload::Nothing).then(|| config.reserved_chunk.unwrap_or(RESERVED_CHUNK));
        config.layers = self.requested.layers.clone();
        config.homes = self.requested.homes.clone();
        config.kv_sizes.clear();

        let graph = layout.graph(self.model)?;
        let usable =
            |target: &TargetDevice| self.machine.device_limit(target, targets, &config).usable();
        let group = &targets[..group_len(&config, targets)];
        let capacities =
            Vec::from_iter(group.iter().map(|x| usable(x).saturating_sub(x.overhead())));
        let is_distributed =
            config.layers.is_some() || config.shares.is_some() || config.homes.is_some();
        let evaluate = |config| self.evaluate(config, &layout, &graph, targets, offload);
        if is_distributed || (group.len() == 1 && offload != Offload::Layers) {
            evaluate(config)
        } else if config.split == Some(Split::Tensor) {
            evaluate(Config { shares: Some(tensor_shares(&capacities)), ..config })
        } else {
            distribute_layers(config, &graph.layers(), capacities, offload, evaluate)
        }
    }

    /// Counts the memory of a plan whose layers are divided, and adds the CPU if it has a part.
    fn evaluate(
        &self,
        mut config: Config,
        layout: &ModelLayout,
        graph: &Graph,
        targets: &[TargetDevice],
        offload: Offload,
    ) -> Result<CandidatePlan<'a>> {
        let (group, expert_only) = targets.split_at(group_len(&config, targets));
        let layers = graph.layers();
        let mut targets = group.to_vec();
        let blocks = layers.iter().filter(|layer| layer.is_block()).count();
        let assigned = config.layers.as_ref().map_or(blocks, |counts| counts.iter().sum());
        let lists_every_device =
            config.layers.as_ref().is_some_and(|counts| counts.len() == targets.len());
        let has_cpu_layers =
            offload == Offload::Layers || (assigned < blocks && lists_every_device);
        let kv_in_ram = config.kv_in_ram.unwrap_or(0);
        let most = layers_by_state(&layers).len();
        if kv_in_ram > most {
            return Err(Error::Input(format!(
                "kv_in_ram is {kv_in_ram}, but {most} layers have KV"
            )));
        }
        let can_attend_to_ram = || {
            !config.attends_on_cpu
                && group.iter().all(|target| target.memory.can_bind_ram)
                && !paged_states(graph, layout.kv_cache.pages).is_empty()
        };
        let needs_cpu = has_cpu_layers || (kv_in_ram > 0 && !can_attend_to_ram());
        if needs_cpu {
            config.layers = config.layers.or((targets.len() == 1).then(|| vec![blocks]));
            let has_expert_cache =
                offload != Offload::Nothing && layers.iter().any(|x| x.experts > 0);
            let busy_gpus = if has_expert_cache {
                concurrent_gpus(&config, group.len() + expert_only.len())
            } else {
                0
            };
            targets.push(self.machine.add_cpu(self.cpu_threads(busy_gpus))?);
            config.homes = Some(homes_with_cpu(&config, graph, targets.len() - 1)?);
        }
        let mut all_needs =
            count_needs(graph.clone(), layout, &config, &targets, offload != Offload::Nothing)?;
        all_needs[0].vision = self.vision.device;
        let expert_only_needs = MemoryNeeds {
            experts: all_needs[0].experts,
            expert_weights: all_needs[0].expert_weights.clone(),
            scratch: EXPERT_ONLY_SCRATCH.min(all_needs[0].experts),
            ..MemoryNeeds::default()
        };
        let first_expert_only = targets.len();
        all_needs.extend(expert_only.iter().map(|_| expert_only_needs.clone()));
        targets.extend_from_slice(expert_only);

        let assignments = targets.iter().zip(all_needs).enumerate().map(|(at, (target, needs))| {
            let mut limit = self.machine.device_limit(target, &targets, &config);
            if config.reserve.is_none() && limit.bytes.is_some() {
                limit.reserve = limit.reserve.max(needs.growth);
            }
            let is_expert_only = at >= first_expert_only;
            let is_bound = limit.bytes.is_some() || config.expert_cache.is_some() || is_expert_only;
            let may_cache = is_bound && !target.is_added_cpu && target.device.bus().is_some();
            let mut assignment = Assignment {
                target: target.clone(),
                limit,
                needs,
                expert_cache: None,
                is_expert_only,
                unused_kv: 0,
            };
            if may_cache && offload != Offload::Nothing {
                assignment.start_expert_cache(config.expert_cache);
            }
            assignment
        });
        let assignments = assignments.collect();
        let lookup_table_bytes = self.model.host_input().map_or(0, |table| table.bytes() as u64);
        let mut plan = CandidatePlan {
            machine: self.machine,
            config,
            layers,
            assignments,
            lookup_table_bytes,
            vision_ram: self.vision.ram,
            page_counts: Vec::new(),
            layers_in_ram: if needs_cpu { 0 } else { kv_in_ram },
            has_borrowed_context: false,
        };
        plan.count_pages(layout.kv_cache.pages);
        Ok(plan)
    }

    /// Returns the threads for a CPU that the planner adds, or `None` for the default. Each GPU
    /// that works on experts at the same time as the CPU keeps one core busy with its launches.
    pub fn cpu_threads(&self, busy_gpus: usize) -> Option<usize> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let calibrated = self.calibration.threads().map(|threads| threads.clamp(1, cores));
        self.requested
            .threads
            .or(calibrated)
            .or((busy_gpus > 0).then(|| cores.saturating_sub(busy_gpus).max(1)))
    }
}

/// Returns how many of that many devices work on a layer's experts at once.
pub(super) fn concurrent_gpus(config: &Config, devices: usize) -> usize {
    if matches!(config.split, Some(Split::Experts | Split::Tensor)) { devices } else { 1 }
}

/// Returns how many of the devices run layers. The rest only cache experts.
fn group_len(config: &Config, targets: &[TargetDevice]) -> usize {
    if config.split == Some(Split::Experts) { 1 } else { targets.len() }
}
