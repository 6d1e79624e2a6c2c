#include "runtime/startup/messages.h"

#include <algorithm>

#include "base/host_name.h"
#include "runtime/engine/messages/protobuf.h"
#include "runtime/startup/startup.pb.h"

// Each encoder names all the members of its type in a structured binding, so that a new one cannot be forgotten.
namespace volley {
namespace {

void to_proto(const TextFile& file, startup::TextFile& sent) {
  sent.set_name(file.name);
  sent.set_text(file.text);
}

TextFile from_proto(const startup::TextFile& sent) { return {sent.name(), sent.text()}; }

void to_proto(const CompanionFile& file, startup::CompanionFile& sent) {
  const auto& [wanted, name, path] = file;
  sent.set_wanted(wanted);
  sent.set_name(name);
  sent.set_path(path);
}

CompanionFile from_proto(const startup::CompanionFile& sent) { return {sent.wanted(), sent.name(), sent.path()}; }

void to_proto(const WeightsConfig& weights, startup::WeightsConfig& sent) {
  const auto& [path, generated, mtp_head, projector, yarn] = weights;
  sent.set_path(path);
  to_proto(mtp_head, *sent.mutable_mtp_head());
  to_proto(projector, *sent.mutable_projector());
  if (yarn) {
    sent.mutable_yarn()->set_factor(yarn->factor);
    if (yarn->original_context) sent.mutable_yarn()->set_original_context(*yarn->original_context);
  }
  if (!generated) return;
  const auto& [experts, dense, shard] = *generated;
  startup::WeightsConfig::Generated& changes = *sent.mutable_generated();
  if (experts) changes.set_experts(*experts);
  if (dense) changes.set_dense(*dense);
  if (shard) changes.set_shard(*shard);
}

WeightsConfig from_proto(const startup::WeightsConfig& sent) {
  const startup::WeightsConfig::Generated& changes = sent.generated();
  const GeneratedWeights generated{present(changes.has_experts(), changes.experts()),
                                   present(changes.has_dense(), changes.dense()),
                                   present(changes.has_shard(), changes.shard())};
  const Yarn yarn{sent.yarn().factor(), present(sent.yarn().has_original_context(), sent.yarn().original_context())};
  return {sent.path(), present(sent.has_generated(), generated), from_proto(sent.mtp_head()),
          from_proto(sent.projector()), present(sent.has_yarn(), yarn)};
}

void to_proto(const DeviceConfig& devices, startup::DeviceConfig& sent) {
  const auto& [kind, memory_limits, gpu_order, exact_gpus, device_files, timeout, jobs_on_host, ram_limits] = devices;
  sent.set_kind(static_cast<int>(kind));
  assign(sent.mutable_memory_limits(), memory_limits);
  assign(sent.mutable_gpu_order(), gpu_order);
  sent.set_exact_gpus(exact_gpus);
  for (const TextFile& file : device_files) to_proto(file, *sent.add_device_files());
  sent.set_timeout(timeout.count());
  sent.set_jobs_on_host(jobs_on_host);
  assign(sent.mutable_ram_limits(), ram_limits);
}

DeviceConfig from_proto(const startup::DeviceConfig& sent) {
  DeviceConfig devices{.kind = static_cast<DeviceKind>(sent.kind()),
                       .memory_limits = to_vector(sent.memory_limits()),
                       .gpu_order = to_vector(sent.gpu_order()),
                       .exact_gpus = sent.exact_gpus(),
                       .timeout = Seconds{sent.timeout()},
                       .jobs_on_host = sent.jobs_on_host(),
                       .ram_limits = to_vector(sent.ram_limits())};
  for (const startup::TextFile& file : sent.device_files()) devices.device_files.push_back(from_proto(file));
  return devices;
}

void to_proto(const WeightSettings& weights, startup::WeightSettings& sent) {
  const auto& [trunk, trunk_group, hyper_connections, awq_metadata_bytes, kv, qpn8] = weights;
  sent.set_trunk(static_cast<int>(trunk));
  sent.set_trunk_group(trunk_group);
  if (hyper_connections) sent.set_hyper_connections(static_cast<int>(*hyper_connections));
  sent.set_awq_metadata_bytes(awq_metadata_bytes);
  sent.set_kv(static_cast<int>(kv));
  sent.set_qpn8(qpn8);
}

WeightSettings from_proto(const startup::WeightSettings& sent) {
  return {.trunk = static_cast<Precision>(sent.trunk()),
          .trunk_group = sent.trunk_group(),
          .hyper_connections = present(sent.has_hyper_connections(), static_cast<Precision>(sent.hyper_connections())),
          .awq_metadata_bytes = sent.awq_metadata_bytes(),
          .kv = static_cast<Precision>(sent.kv()),
          .qpn8 = sent.qpn8()};
}

void to_proto(const Settings& settings, startup::Settings& sent) {
  const auto& [tp, pp, context, chunk, sequences, saved_states, weights, expert_slots, drafts, lookup, expert_cache,
               cold, expert_store, qpn8_where_free, objective, hit_curve, prefix_ram, prefix_ram_where_spare, vision,
               image_tokens] = settings;
  if (tp) sent.set_tp(*tp);
  if (pp) sent.set_pp(*pp);
  if (context) sent.set_context(*context);
  if (chunk) sent.set_chunk(*chunk);
  sent.set_sequences(sequences);
  sent.set_saved_states(saved_states);
  to_proto(weights, *sent.mutable_weights());
  if (expert_slots) sent.set_expert_slots(*expert_slots);
  if (drafts) sent.set_drafts(*drafts);
  if (lookup) sent.set_lookup(*lookup);
  sent.set_expert_cache(expert_cache);
  sent.set_cold(cold);
  sent.set_expert_store(static_cast<int>(expert_store));
  sent.set_qpn8_where_free(qpn8_where_free);
  sent.set_objective(static_cast<int>(objective));
  assign(sent.mutable_hit_curve(), hit_curve);
  if (prefix_ram) sent.set_prefix_ram(*prefix_ram);
  sent.set_prefix_ram_where_spare(prefix_ram_where_spare);
  sent.set_vision(static_cast<int>(vision));
  sent.set_image_tokens(image_tokens);
}

Settings from_proto(const startup::Settings& sent) {
  return {.tp = present(sent.has_tp(), sent.tp()),
          .pp = present(sent.has_pp(), sent.pp()),
          .context = present(sent.has_context(), sent.context()),
          .chunk = present(sent.has_chunk(), sent.chunk()),
          .sequences = sent.sequences(),
          .saved_states = sent.saved_states(),
          .weights = from_proto(sent.weights()),
          .expert_slots = present(sent.has_expert_slots(), sent.expert_slots()),
          .drafts = present(sent.has_drafts(), sent.drafts()),
          .lookup = present(sent.has_lookup(), sent.lookup()),
          .expert_cache = sent.expert_cache(),
          .cold = sent.cold(),
          .expert_store = static_cast<StorePlace>(sent.expert_store()),
          .qpn8_where_free = sent.qpn8_where_free(),
          .objective = static_cast<Objective>(sent.objective()),
          .hit_curve = to_vector(sent.hit_curve()),
          .prefix_ram = present(sent.has_prefix_ram(), sent.prefix_ram()),
          .prefix_ram_where_spare = sent.prefix_ram_where_spare(),
          .vision = static_cast<Vision>(sent.vision()),
          .image_tokens = sent.image_tokens()};
}

void to_proto(const HostConfig& host, startup::HostConfig& sent) {
  const auto& [threads, cache] = host;
  const auto& [misses, instructions, store_folder, heat, locality, steers_only_cached] = cache;
  if (threads) sent.set_threads(*threads);
  sent.set_misses(static_cast<int>(misses));
  sent.set_instructions(instructions);
  sent.set_store_folder(store_folder);
  assign(sent.mutable_heat(), heat);
  if (locality) sent.set_locality(static_cast<int>(*locality));
  sent.set_steers_only_cached(steers_only_cached);
}

HostConfig from_proto(const startup::HostConfig& sent) {
  return {.threads = present(sent.has_threads(), sent.threads()),
          .cache = {.misses = static_cast<MissWay>(sent.misses()),
                    .instructions = sent.instructions(),
                    .store_folder = sent.store_folder(),
                    .heat = to_vector(sent.heat()),
                    .locality = present(sent.has_locality(), static_cast<Locality>(sent.locality())),
                    .steers_only_cached = sent.steers_only_cached()}};
}

void to_proto(const DeviceSpec& spec, startup::DeviceSpec& sent) {
  const auto& [name, reported_as, compute_capability, memory_bytes, context_bytes, bandwidth, tensor_flops, fp32_flops,
               pcie, nvlink, constants, measured, multiprocessors] = spec;
  sent.set_name(name);
  sent.set_reported_as(reported_as);
  sent.set_compute_capability(compute_capability);
  sent.set_memory_bytes(memory_bytes);
  sent.set_context_bytes(context_bytes);
  sent.set_bandwidth(bandwidth);
  sent.set_tensor_flops(tensor_flops);
  sent.set_fp32_flops(fp32_flops);
  sent.set_pcie(pcie);
  sent.set_nvlink(nvlink);
  assign(sent.mutable_constants(), constants.values);
  sent.set_measured(measured);
  sent.set_multiprocessors(multiprocessors);
}

DeviceSpec from_proto(const startup::DeviceSpec& sent) {
  ByCost constants;
  std::copy_n(sent.constants().begin(), std::min<size_t>(sent.constants_size(), kCosts), constants.values.begin());
  return {.name = sent.name(),
          .reported_as = sent.reported_as(),
          .compute_capability = sent.compute_capability(),
          .memory_bytes = sent.memory_bytes(),
          .context_bytes = sent.context_bytes(),
          .bandwidth = sent.bandwidth(),
          .tensor_flops = sent.tensor_flops(),
          .fp32_flops = sent.fp32_flops(),
          .pcie = sent.pcie(),
          .nvlink = sent.nvlink(),
          .constants = constants,
          .measured = sent.measured(),
          .multiprocessors = sent.multiprocessors()};
}

void to_proto(const HostSpec& spec, startup::HostSpec& sent) {
  const auto& [ram_bytes, ram_bandwidth, pcie, network_bandwidth, pcie_bandwidth, expert_rates] = spec;
  if (ram_bytes) sent.set_ram_bytes(*ram_bytes);
  sent.set_ram_bandwidth(ram_bandwidth);
  sent.set_pcie(pcie);
  sent.set_network_bandwidth(network_bandwidth);
  if (pcie_bandwidth) sent.set_pcie_bandwidth(*pcie_bandwidth);
  for (const auto& [name, rates] : expert_rates) {
    startup::ExpertRates& own = (*sent.mutable_expert_rates())[name];
    own.set_one_row(rates.one_row);
    own.set_rows(rates.rows);
  }
}

HostSpec from_proto(const startup::HostSpec& sent) {
  HostSpec spec{present(sent.has_ram_bytes(), sent.ram_bytes()), sent.ram_bandwidth(), sent.pcie(),
                sent.network_bandwidth(), present(sent.has_pcie_bandwidth(), sent.pcie_bandwidth())};
  for (const auto& [name, rates] : sent.expert_rates()) spec.expert_rates[name] = {rates.one_row(), rates.rows()};
  return spec;
}

}  // namespace

void to_proto(const EngineConfig& config, startup::EngineConfig& sent) {
  const auto& [weights, devices, planning, host, all_reduce, overlap, heat_file, prefix_store] = config;
  const auto& [settings, saved_plan] = planning;
  to_proto(weights, *sent.mutable_weights());
  to_proto(devices, *sent.mutable_devices());
  to_proto(settings, *sent.mutable_settings());
  if (saved_plan) to_proto(*saved_plan, *sent.mutable_saved_plan());
  to_proto(host, *sent.mutable_host());
  sent.set_all_reduce(static_cast<int>(all_reduce));
  if (overlap) sent.set_overlap(*overlap);
  if (heat_file) sent.set_heat_file(*heat_file);
  if (!prefix_store) return;
  const auto& [folder, bytes] = *prefix_store;
  sent.mutable_prefix_store()->set_folder(folder);
  sent.mutable_prefix_store()->set_bytes(bytes);
}

EngineConfig from_proto(const startup::EngineConfig& sent) {
  return {.weights = from_proto(sent.weights()),
          .devices = from_proto(sent.devices()),
          .planning = {from_proto(sent.settings()), present(sent.has_saved_plan(), from_proto(sent.saved_plan()))},
          .host = from_proto(sent.host()),
          .all_reduce = static_cast<AllReduce>(sent.all_reduce()),
          .overlap = present(sent.has_overlap(), sent.overlap()),
          .heat_file = present(sent.has_heat_file(), sent.heat_file()),
          .prefix_store = present(sent.has_prefix_store(),
                                  PrefixStoreConfig{sent.prefix_store().folder(), sent.prefix_store().bytes()})};
}

Message encode(const EngineConfig& config) {
  startup::EngineConfig sent;
  to_proto(config, sent);
  return serialize(sent);
}

EngineConfig decode_engine_config(const Message& message) { return from_proto(parse<startup::EngineConfig>(message)); }

Message encode(const RankDevice& device) {
  const auto& [host, name, free_bytes, limit_bytes, own_reserve, link_reserve, index, nvlink_peers, spec, host_spec] =
      device;
  startup::RankDevice sent;
  sent.set_host(host);
  sent.set_name(name);
  sent.set_free_bytes(free_bytes);
  sent.set_limit_bytes(limit_bytes);
  sent.set_own_reserve(own_reserve);
  sent.set_link_reserve(link_reserve);
  sent.set_index(index);
  sent.set_nvlink_peers(nvlink_peers);
  to_proto(spec, *sent.mutable_spec());
  to_proto(host_spec, *sent.mutable_host_spec());
  return serialize(sent);
}

RankDevice decode_rank_device(const Message& message) {
  const auto sent = parse<startup::RankDevice>(message);
  return {.host = sent.host(),
          .name = sent.name(),
          .free_bytes = sent.free_bytes(),
          .limit_bytes = sent.limit_bytes(),
          .own_reserve = sent.own_reserve(),
          .link_reserve = sent.link_reserve(),
          .index = sent.index(),
          .nvlink_peers = sent.nvlink_peers(),
          .spec = from_proto(sent.spec()),
          .host_spec = from_proto(sent.host_spec())};
}

std::vector<HostValue> gather_with_hosts(World& world, const std::string& value) {
  startup::HostValue own;
  own.set_host(host_name());
  own.set_value(value);
  std::vector<HostValue> all;
  for (const Message& message : world.all_gather(serialize(own))) {
    const auto sent = parse<startup::HostValue>(message);
    all.push_back({sent.host(), sent.value()});
  }
  return all;
}

}  // namespace volley
