#include "client/cli/run/variables.h"

#include "core/base/text.h"
#include "core/base/units.h"

namespace gpuadmit::cli {

std::map<std::string, std::string> variables_of(const v1::Grant& grant,
                                                const std::string& fraction) {
  std::vector<std::string> uuids;
  std::vector<std::string> lanes;
  for (const v1::GrantDevice& device : grant.devices()) {
    uuids.push_back(device.uuid());
    lanes.push_back(cat(device.lane()));
  }
  return {{"GPUADMIT_GRANT_ID", grant.id()},
          {"GPUADMIT_BYTES", cat(grant.bytes())},
          {"GPUADMIT_MIB", cat(grant.bytes() / kMiB)},
          {"GPUADMIT_FRACTION", fraction},
          {"GPUADMIT_LANE", lanes.at(0)},
          {"GPUADMIT_LANES", join(lanes, ",")},
          {"GPUADMIT_DEVICES", join(uuids, ",")}};
}

}  // namespace gpuadmit::cli
