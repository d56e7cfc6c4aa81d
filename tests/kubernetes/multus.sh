#!/bin/bash
# A chained CNI plugin that does Multus's job on the node of kube.sh: it attaches the networks that
# a pod asks for, configured by DIR/networks/NAME.json, and writes the pod's network-status.
# A network's `then` names a plugin to chain after it.
set -euo pipefail

if [ "$CNI_COMMAND" = VERSION ]; then
  echo '{"cniVersion": "1.0.0", "supportedVersions": ["1.0.0"]}'
  exit
fi
config=$(cat)
IFS='|' read -r dir networks < <(jq -r <<<"$config" \
  '"\(.rig)|\(.runtimeConfig["io.kubernetes.cri.pod-annotations"]["k8s.v1.cni.cncf.io/networks"] // "")"')
argument() { sed -E "s/.*$1=([^;]*).*/\1/" <<<"$CNI_ARGS"; }
namespace=$(argument K8S_POD_NAMESPACE)
pod=$(argument K8S_POD_NAME)
requests() { # as NETWORK or NETWORK@INTERFACE
  if [[ $networks == '['* ]]; then
    jq -r '.[] | "\(.namespace)/\(.name)@\(.interface)"' <<<"$networks"
  else
    echo "${networks//,/ }"
  fi
}

status=$(jq -c '[{name: "pods", interface: "eth0", default: true,
  ips: [.prevResult.ips[]?.address | split("/")[0]]}]' <<<"$config")
number=0
for request in $(requests); do
  network=${request%@*}
  interface=net$((++number))
  [[ $request != *@* ]] || interface=${request#*@}
  attachment=$dir/networks/${network#*/}.json
  plugin=$(jq -r .type "$attachment")
  result=$(CNI_IFNAME=$interface "$CNI_PATH/$plugin" <"$attachment")
  [ "$CNI_COMMAND" = ADD ] || continue
  chained=$(jq -r '.then // ""' "$attachment")
  if [ -n "$chained" ]; then
    jq --argjson result "$result" '{cniVersion, name, type: .then, prevResult: $result}' "$attachment" |
      CNI_IFNAME=$interface "$CNI_PATH/$chained" >&2
  fi
  [[ $network == */* ]] || network=$namespace/$network
  status=$(jq -c --argjson so_far "$status" --arg name "$network" '. as $result | $so_far + [
    .interfaces[] | select(.sandbox)
    | {name: $name, interface: .name, mac, ips: [$result.ips[].address | split("/")[0]]}]' <<<"$result")
done

[ "$CNI_COMMAND" = ADD ] || exit 0
echo "${CNI_NETNS##*/}" >"$dir/sandboxes/$namespace.$pod"
if [ -n "$networks" ]; then
  kubectl --kubeconfig "$dir/kubeconfig" --cache-dir "$dir/state/cache" -n "$namespace" \
    annotate --overwrite pod "$pod" "k8s.v1.cni.cncf.io/network-status=$status" >&2
fi
jq -c .prevResult <<<"$config"
