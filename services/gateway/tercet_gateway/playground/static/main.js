import { startChat } from "./chat/chat.js";
import { startSettings } from "./chat/settings.js";
import { startDecisions } from "./decisions/decisions.js";
import { startFleet } from "./fleet/fleet.js";
import { startButtons } from "./frame/buttons.js";
import { startKeyForm } from "./frame/key-form.js";
import { startModels } from "./frame/models.js";
import { startViews } from "./frame/views.js";

startButtons();
startViews();
startKeyForm();
startSettings();
startChat();
startDecisions();
startModels();
startFleet();
