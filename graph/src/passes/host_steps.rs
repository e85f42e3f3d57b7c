//! Finds the layers of experts among a plan's stages, and describes the host's step at each.

use std::collections::HashMap;

use crate::offload::{HostStep, NextLayer};
use crate::task::{Project, Work};
use crate::{Graph, Place, Sizes, Stage, Value};

/// The most rows of a step whose experts are predicted. A larger one needs too many to choose among.
const MAX_PREDICTED_ROWS: usize = 8;

/// The stages of one layer of experts.
pub(crate) struct ExpertLayer {
    pub first: usize,
    /// See [`HostStep::has_second`].
    pub second: Option<usize>,
    pub ids: Value,
    /// The prediction of the next layer's ids, if the plan computes one.
    pub prediction: Option<Value>,
}

/// Returns the predictions of routing that a plan for `outputs` computes beside them.
pub(crate) fn predictions(graph: &Graph, outputs: &[Value], sizes: &Sizes) -> Vec<Value> {
    let Some(predictions) = &graph.predictions else { return Vec::new() };
    let needed = graph.needed_for(outputs);
    let is_small =
        |x: Value| graph[x].ty.resolve(sizes).is_ok_and(|x| x.rows() <= MAX_PREDICTED_ROWS);
    let wanted = predictions.iter().filter(|(ids, _)| needed[ids.0] && is_small(**ids));
    wanted.map(|(_, &prediction)| prediction).collect()
}

/// Returns the layers of experts, if the graph is for an expert cache. `values` has the value of
/// each operand of each stage.
pub(crate) fn expert_layers(
    graph: &Graph,
    outputs: &[Value],
    stages: &[Stage],
    values: &[Vec<Value>],
) -> Vec<ExpertLayer> {
    let Some(predictions) = &graph.predictions else { return Vec::new() };
    let mut uses = HashMap::<Value, usize>::new();
    for &value in values.iter().flatten().chain(outputs) {
        *uses.entry(graph.owner(value)).or_default() += 1;
    }
    let mut layers: Vec<ExpertLayer> = Vec::new();
    for (first, stage) in stages.iter().enumerate() {
        let Some((project, ids)) = experts_of(stage) else { continue };
        if layers.iter().any(|layer| layer.second == Some(first)) {
            continue;
        }
        let ids = values[first][ids];
        let result = values[first][project.projections[0].output];
        let next = (first + 1..stages.len()).find(|&x| stages[x].device == stage.device);
        let second = next.filter(|&second| {
            experts_of(&stages[second]).is_some_and(|(other, other_ids)| {
                (values[second][other_ids], values[second][other.input]) == (ids, result)
                    && stages[second].task.expert_count(other) == stage.task.expert_count(project)
                    && uses[&result] == 2
            })
        });
        let prediction = predictions.get(&ids).copied().filter(|x| uses.contains_key(x));
        layers.push(ExpertLayer { first, second, ids, prediction });
    }
    layers
}

/// Gives the first stage of each layer its host step, once the stages have their places.
pub(crate) fn add_host_steps(stages: &mut [Stage], layers: &[ExpertLayer], values: &[Vec<Value>]) {
    let operands = stages.iter().zip(values).flat_map(|(stage, values)| {
        values.iter().copied().zip(stage.places[..stage.task.operands.len()].iter().copied())
    });
    let places: HashMap<Value, Place> = operands.collect();
    for (index, layer) in layers.iter().enumerate() {
        let device = stages[layer.first].device;
        let next = layers[index + 1..].iter().find(|next| stages[next.first].device == device);
        let next = next.map(|next| {
            let between = &stages[layer.second.unwrap_or(layer.first) + 1..next.first];
            let between = || between.iter().filter(|stage| stage.device == device);
            let own = [next.first].into_iter().chain(next.second).map(|index| &stages[index]);
            // The products of one layer are separate steps if another stage comes between them.
            let prediction = layer.prediction.filter(|_| next.ids != layer.ids);
            NextLayer {
                stacks: own.flat_map(|x| weights(x).map(|id| x.places[id])).collect(),
                predicted_ids: prediction.map(|prediction| places[&prediction]),
                launches_between: between().count(),
                bytes_between: between()
                    .flat_map(|x| weights(x).map(|id| x.task.spec(id).bytes()))
                    .sum(),
            }
        });
        stages[layer.first].host_step = Some(HostStep { has_second: layer.second.is_some(), next });
    }
}

/// Returns the work of a stage of experts, and the operand that has their ids.
fn experts_of(stage: &Stage) -> Option<(&Project, usize)> {
    match &stage.task.work {
        Work::Project(project) => project.experts.map(|ids| (project, ids)),
        _ => None,
    }
}

/// Returns the operands that a stage multiplies by.
fn weights(stage: &Stage) -> impl Iterator<Item = usize> {
    let projections = match &stage.task.work {
        Work::Project(project) => &project.projections[..],
        _ => &[],
    };
    projections.iter().flat_map(|projection| &projection.weights).copied()
}
